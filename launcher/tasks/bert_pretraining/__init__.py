"""BERT pretraining on plain text, with masked-word and next-sentence losses."""

from launcher.tasks.settings import on_first_use

__getattr__ = on_first_use(__name__, "BertPretraining")
