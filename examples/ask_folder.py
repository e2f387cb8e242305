"""Answers questions about a folder of text files, through one server with three models.

headrace serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \
    cross-encoder/ms-marco-MiniLM-L6-v2
python examples/ask_folder.py FOLDER QUESTION... [--socket SOCKET]

No call names a model, so each goes to the first one that fits it.
"""

import argparse
import re
import textwrap
from pathlib import Path

from headrace import Client, SamplingParams

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("folder", type=Path, help="a folder with .txt or .md files, in UTF-8")
parser.add_argument("questions", nargs="+")
parser.add_argument("--socket", help="the server's socket, if it is not the default")
args = parser.parse_args()

sources, passages = [], []
for path in sorted(args.folder.rglob("*")):
    if path.suffix.lower() in (".txt", ".md") and path.is_file():
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            parser.error(f"{path} is not UTF-8")
        for paragraph in re.split(r"\n\s*\n", text):
            for passage in textwrap.wrap(paragraph, 800):
                sources.append(path.relative_to(args.folder))
                passages.append(passage)
if not passages:
    parser.error(f"{args.folder} has no text in .txt or .md files")

client = Client(args.socket)
options = {"use_activation": True, "truncate_prompt_tokens": -1}  # Normalized, and cut to fit.
vectors = client.embed(passages, input_type="document", **options)

for question in args.questions:
    # The embedder finds candidates quickly, and the reranker reads each beside the question.
    [query] = client.embed(question, input_type="query", **options)
    nearest = (vectors @ query).argsort()[::-1][:20]
    best = client.rerank(
        question, [passages[i] for i in nearest], top_n=2, truncate_prompt_tokens=-1
    )
    context = "\n\n".join(each.document for each in best)
    prompt = f"{context}\n\nUsing only the text above, answer in one sentence: {question}"
    params = SamplingParams(temperature=0, max_tokens=80)
    reply = client.chat([{"role": "user", "content": prompt}], params)
    cited = dict.fromkeys(str(sources[nearest[each.index]]) for each in best)
    print(f"{question}\n{reply.text}\nSources: {', '.join(cited)}\n")
