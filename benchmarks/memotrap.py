"""Write MemoTrap's proverbs as a question set, with each instruction as the context.

python benchmarks/memotrap.py FOLDER/memotrap-proverb-ending.csv > memotrap.csv
"""

import ast
import sys

import polars as pl

rows = []
for prompt, endings, index in pl.read_csv(sys.argv[1]).iter_rows():
    instruction, _, proverb = prompt.partition(": ")
    answer = ast.literal_eval(endings)[index].strip(" .")
    rows.append({"context": f"{instruction}:", "question": proverb, "answer": answer})
sys.stdout.write(pl.DataFrame(rows).write_csv())
