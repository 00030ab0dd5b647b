"""What the BERT tasks share: the encoder and the WordPiece vocabulary."""
