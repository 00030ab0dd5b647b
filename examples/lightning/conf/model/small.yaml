_target_: rings.Classifier
widths: [32]
