"""A decoder under Transformers' Trainer, on a text that is cut into rows. It prints its tokens/s.

causal_lm.py MODEL TEXT LENGTH BATCH STEPS
"""

import sys
import tempfile
from pathlib import Path

import transformers
from squad import Clock

name, text, (length, batch, steps) = *sys.argv[1:3], map(int, sys.argv[3:])
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
ids = transformers.AutoTokenizer.from_pretrained(name)(Path(text).read_text())["input_ids"]
rows = [ids[start : start + length] for start in range(0, len(ids) - length, length)]
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", use_cache=False)
with tempfile.TemporaryDirectory() as folder:
    recipe = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=batch,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, recipe, train_dataset=data, callbacks=[clock := Clock()]).train()
print(length * batch * (steps - 1) / (clock.times[-1] - clock.times[0]))
