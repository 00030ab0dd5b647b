_target_: launcher.tasks.fastspeech2.FastSpeech2

# train_files: a folder of wavs and TextGrids, or a prepared one; with no files, the data is generated
# eval_files: null is a prepared folder's own validation set, or else held_out_fraction
