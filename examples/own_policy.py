"""Plays a task with a Hugging Face model or an OpenAI-compatible server, and shows what a trainer would get.

python examples/own_policy.py tasks/ledger HuggingFaceTB/SmolLM2-135M-Instruct
python examples/own_policy.py tasks/ledger MODEL --url http://localhost:8000/v1
"""

import argparse

from tercet import rl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("tasks")
parser.add_argument("model")
parser.add_argument("--url", help="of an OpenAI-compatible server")
arguments = parser.parse_args()

task = rl.load_tasks(arguments.tasks)[0]
policy: rl.Policy
if arguments.url:
    policy = rl.OpenAIPolicy(arguments.url, arguments.model, logprobs=True, max_tokens=128)
else:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(arguments.model),
        AutoTokenizer.from_pretrained(arguments.model),
    )
    policy = rl.HuggingFacePolicy(model, tokenizer, max_tokens=128)

with rl.Environment() as environment:
    (group,) = environment.rollout(policy, [task], group=2)

for episode in group:
    for message in episode.messages:
        print(f"[{message['role']}]", message["content"], *message.get("tool_calls", ()))
    print(f"reward {episode.reward}", episode.failure or "")
    if episode.token_ids and episode.mask and episode.logprobs:
        print(
            f"{len(episode.token_ids)} tokens, {sum(episode.mask)} of the policy's, log p {sum(episode.logprobs):.1f}"
        )
    print()
