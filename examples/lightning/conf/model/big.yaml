_target_: rings.Classifier
widths: [64, 64]
