"""BERT pretraining on plain text, with masked-word and next-sentence losses."""

from launcher.tasks.bert_pretraining.task import BertPretraining

__all__ = ["BertPretraining"]
