# @schema launcher.tasks.causal_lm.model_settings.DecoderSettings
# A small decoder for task=causal_lm, which has the schema's defaults.
{}
