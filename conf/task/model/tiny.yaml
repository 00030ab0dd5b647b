# @schema launcher.tasks.bert.settings.BertModelSettings
# A small BERT, which has the schema's defaults.
{}
