"""Kills an agent at random points while its link flaps, and then audits what happened.

    python agent/tests/e2e/fault_run.py --kills 500 --seed 1

The seed fixes the jobs, the delays and the link's schedule; the scheduler still has its say.
"""

import argparse
import collections
import json
import os
import random
import re
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

from agent_harness import IN_DOUBT, SANITIZER_MARKS, WAITING, Agent, Ledger
from fault_site import CUTS, KEY, SITE, Site, items_of, work_on
from scripted_model import ScriptedModel

PRIORITIES = ["critical", "log", "metadata"]
ACKNOWLEDGEMENT = re.compile(r"^(\S+) (step \d+) (\w+: .*)\n", re.MULTILINE)


class Trial:
    def __init__(self, folder, seed, misdeclare):
        self.dice = random.Random(seed)
        self.seed = seed
        self.site = Site(folder / "site")
        self.agent = Agent(folder)
        self.ledger = Ledger(folder)
        self.local_model = ScriptedModel()
        self.local_model.reply_to = work_on
        self.idempotent = ["*" if misdeclare else "deposit"]
        self.jobs, self.acknowledged = [], []
        self.counts = collections.Counter()

    def configure(self, linger):
        here = {"name": "here", "command": self.ledger.command, "idempotent": self.idempotent}
        there = {"name": "site", "url": self.site.tools.origin, "idempotent": self.idempotent, "timeout": 0.3}
        return self.agent.configure(
            boundary={"allow": [SITE]},
            model={"url": self.site.model.url, "timeout": 0.3},
            fallback_model=[{"url": self.local_model.url}],
            mcp=[here, there],
            agent={"delegates": ["clerk"]},
            agents={"clerk": {"tools": ["append"]}},
            link={"debounce": 0.05, "first_backoff": 0.02, "longest_backoff": 0.3, "patience": 1},
            outbox={"url": self.site.receiver_url, "api_key_env": "SITE_KEY", "linger": linger},
        )

    def settlement(self, job):
        """What an operator would do: look at the tool's own records."""
        doubt = self.agent.json("status", job)["call_in_doubt"]
        self.counts["calls in doubt"] += 1
        remote = doubt["tool"].startswith("site_")
        if self.site.tools.took_effect(doubt["id"]) if remote else doubt["id"] in str(self.ledger.entries()):
            self.counts["calls in doubt that had acted"] += 1
            return ["--settle", "done", "--result", f"wrote {doubt['arguments']['text']}"]
        return ["--settle", "failed" if remote else "retry"]

    def attempt(self, arguments, kill):
        process = self.agent.start(*arguments, env=KEY)
        heard = ""
        if kill:
            # Some kills fall in start-up and recovery, and most shortly after some step.
            steps = self.dice.randrange(6)
            while len(re.findall(" (?:decided|result): ", heard)) < steps and (line := process.stderr.readline()):
                heard += line
            time.sleep(self.dice.uniform(0, 0.015 if steps else 0.1))
            process.kill()
        heard += process.stderr.read()
        process.communicate()
        assert process.returncode in (0, IN_DOUBT, WAITING, -signal.SIGKILL), heard
        assert not any(mark in heard for mark in SANITIZER_MARKS), heard
        self.acknowledged += ACKNOWLEDGEMENT.findall(heard)
        if "stopped, in doubt" in heard:  # its work was over, so a kill does not count
            return IN_DOUBT
        self.counts["kills"] += process.returncode == -signal.SIGKILL
        return process.returncode

    def do_job(self, kills):
        self.jobs.append(job := f"job{self.seed}-{len(self.jobs)}")
        status = None
        while status != 0:
            if status == IN_DOUBT:
                arguments = ["resume", job, *self.settlement(job)]
            else:
                arguments = ["run", self.configure(linger=0), job, "--id", job]
            status = self.attempt(arguments, kill=self.counts["kills"] < kills)
            if self.dice.random() < 0.04:
                self.site.restart_receiver()
                self.counts["kills of the receiver"] += 1

    def drain(self):
        self.agent("run", self.configure(linger=120), self.jobs[0], "--id", self.jobs[0], env=KEY)
        assert not any(self.agent.json("status")["outbox"].values()), "the outbox did not drain"

    def suffer(self, kills):
        self.do_job(kills=0)  # so that the site's tools are known
        stop = threading.Event()
        flapper = threading.Thread(target=self.site.flap, args=(random.Random(self.seed), stop))
        flapper.start()
        try:
            while self.counts["kills"] < kills:
                self.do_job(kills)
        finally:
            stop.set()
            flapper.join()
        self.drain()

    def audit_backlog(self):
        """Local work goes on with the link down, and what it queued then leaves strictly by priority."""
        before = len(self.site.inbox())
        self.site.set_link(CUTS[1])
        for item in "offline/0", "offline/1":
            self.agent("run", self.configure(linger=0), f"item {item}", env=KEY)
        self.site.set_link()
        self.drain()
        order = [message["priority"] for message in self.site.inbox()[before:]]
        assert order == ["critical"] * 2 + ["log"] * 4 + ["metadata"] * 2, order

    def audit_effects(self):
        effects = collections.Counter(self.ledger.texts() + self.site.tools.ledger.texts())
        repeated = [text for text, count in effects.items() if count > 1]
        assert not repeated, f"effects happened twice: {repeated}"
        assert set(effects) == {item for job in self.jobs for item in items_of(job)}, "effects are missing"
        self.counts["effects"] = len(effects)

    def audit_log(self):
        runs = self.agent.json("ls", "--all")
        assert {run["status"] for run in runs} == {"done"}
        logged = collections.Counter()
        for run in runs:
            lines = self.agent("log", run["run"]).stdout.splitlines()
            logged.update((run["run"], *line.split("  ", 2)[1:]) for line in lines)
        lost = collections.Counter(self.acknowledged) - logged
        assert not lost, f"acknowledged steps were lost: {lost}"
        self.counts["acknowledged records"] = len(self.acknowledged)
        self.counts["verified records"] = self.agent.json("status", "--verify")["verified"]["records"]

    def audit_outbox(self):
        written = {}
        for run in self.agent.json("ls", "--all"):
            records = self.agent.log(run["run"])
            calls = [each["id"] for record in records for each in record["record"].get("calls", [])]
            assert calls == [record["record"]["id"] for record in records if record["kind"] == "result"]
            for record in records:
                if record["kind"] not in ("configured", "calling"):
                    written[f"{run['run']}:{record['position']}"] = record["time"], record["position"]
        inbox = self.site.inbox()
        assert sorted(message["key"] for message in inbox) == sorted(written), "messages were lost or doubled"

        # Nothing may arrive before a message that is both older and at least as urgent.
        newest = [("", 0)] * len(PRIORITIES)
        for message in inbox:
            rank, when = PRIORITIES.index(message["priority"]), written[message["key"]]
            assert max(newest[rank:]) < when, f"{message['key']} was overtaken"
            self.counts["messages that waited for more urgent ones"] += max(newest) > when
            newest[rank] = when
        self.counts["messages"] = len(inbox)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--misdeclare", action="store_true", help="call every tool idempotent; the audit must fail")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.isolated:
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--isolated"])

    with tempfile.TemporaryDirectory(prefix="tercet-faults-") as folder:
        trial = Trial(Path(folder), options.seed, options.misdeclare)
        try:
            trial.suffer(options.kills)
            trial.audit_effects()
            trial.audit_backlog()
            trial.audit_log()
            trial.audit_outbox()
        finally:
            trial.agent.close()
            trial.site.office.close()
    print(json.dumps({"jobs": len(trial.jobs), "cuts of the link": trial.site.cuts, **trial.counts}, indent=2))


if __name__ == "__main__":
    main()
