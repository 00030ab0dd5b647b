kind: lamb  # AdamW, with each tensor's step scaled to that tensor's norm
