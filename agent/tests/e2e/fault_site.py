"""The world of the fault test: a device and a site in two network namespaces, with a link between them and no other."""

import ctypes
import json
import random
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import ledger_server
from agent_harness import Agent, Ledger
from scripted_model import BackgroundServer, JsonHandler, ScriptedModel, call, results, say, together

NEW_NETWORK = 0x40000000
DEVICE, SITE = "192.0.2.2", "192.0.2.1"
ITEMS_PER_JOB = 10
KEY = {"SITE_KEY": "the-key-of-the-fault-test"}
CUTS = ("drop", "meta l4proto tcp reject with tcp reset")


def work_on(request):
    """The model. It writes whichever of a job's items it has no result for, so a forgotten result shows as a repeat."""
    task = next(message["content"] for message in request["messages"] if message["role"] == "user")
    done = {result.removeprefix("wrote ") for result in results(request)}
    if task.startswith("item "):
        item = task.removeprefix("item ")
        return say(f"wrote {item}") if item in done else call("append", text=item, pause=0.003)
    left = [item for item in items_of(task) if item not in done]
    if not left:
        return say(f"finished {task}")
    dice = random.Random(left[0])

    def write(item):
        tool = dice.choice(["append", "deposit", "site_append", "site_deposit", "clerk"])
        return call(tool, task=f"item {item}") if tool == "clerk" else call(tool, text=item, pause=dice.random() / 100)

    return together(*map(write, left[: dice.choice([1, 1, 3])]))


def items_of(job):
    return [f"{job}/{number}" for number in range(ITEMS_PER_JOB)]


class SiteToolsHandler(JsonHandler):
    def do_POST(self):
        request, tools = self.read_json(), self.server.owner
        with tools.lock:
            if "id" not in request or self.headers["Idempotency-Key"] in tools.void:
                return self.send(202, "")
            reply = ledger_server.answer(str(tools.ledger.file), request)
        return self.send(200, reply)


class SiteTools(BackgroundServer):
    def __init__(self, folder):
        self.ledger, self.lock, self.void = Ledger(folder), threading.Lock(), set()
        super().__init__(SiteToolsHandler, SITE)

    def took_effect(self, key):
        """And if not, it never will: a dead client's request may still be on its way."""
        with self.lock:
            self.void.add(key)
            return key in {entry["key"] for entry in self.ledger.entries()}


class Site:
    """A model, tools and `tercet agent serve`. The process must already have a network namespace of its own."""

    def __init__(self, folder):
        interfaces = json.loads(subprocess.check_output(["ip", "-json", "address"]))
        assert not any(each["addr_info"] for each in interfaces), "this is not a fresh network namespace"
        folder.mkdir()
        self.thread = ThreadPoolExecutor(1)  # the site's namespace is this thread's, with all that it starts
        assert self.there(ctypes.CDLL(None).unshare, NEW_NETWORK) == 0
        wire = f"link add device type veth peer name site netns {self.there(threading.get_native_id)}\n"
        setup = "link set lo up\naddress add {1}/30 dev {0}\nlink set {0} up\n"
        subprocess.run(["ip", "-batch", "-"], input=wire + setup.format("device", DEVICE), text=True, check=True)
        self.there(subprocess.run, ["ip", "-batch", "-"], input=setup.format("site", SITE), text=True, check=True)

        self.model = self.there(ScriptedModel, SITE)
        self.model.reply_to = work_on
        self.tools = self.there(SiteTools, folder)
        self.office = Agent(folder)
        self.receiver_url = f"http://{SITE}:7700"
        self.receiver = None
        self.restart_receiver()
        self.cuts = 0

    def there(self, function, *arguments, **options):
        return self.thread.submit(function, *arguments, **options).result()

    def restart_receiver(self):
        self.office.close()
        flags = ["--listen", self.receiver_url.removeprefix("http://"), "--api-key-env", "SITE_KEY", "--json"]
        self.receiver = self.there(self.office.start, "serve", *flags, env=KEY)
        assert self.receiver.stdout.readline(), self.receiver.stderr.read()

    def set_link(self, cut=None, hook="input"):
        """A cut of the site's output lets requests in, and loses their replies."""
        rules = "table inet flap\ndelete table inet flap\n"
        if cut:
            self.cuts += 1
            match = f"ip {'saddr' if hook == 'input' else 'daddr'} {DEVICE}"
            rules += f"table inet flap {{\nchain cut {{\ntype filter hook {hook} priority 0\n{match} {cut}\n}}\n}}\n"
        self.there(subprocess.run, ["nft", "-f", "-"], input=rules, text=True, check=True)

    def flap(self, dice, stop):
        while not stop.wait(dice.uniform(0.05, 0.8)):
            self.set_link(*dice.choice([(CUTS[0], "input"), (CUTS[1], "input"), (CUTS[0], "output")]))
            stop.wait(dice.uniform(0.05, 0.6))
            self.set_link()

    def inbox(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        messages = []
        while True:
            url = f"{self.receiver_url}/inbox?after={messages[-1]['number'] if messages else 0}"
            with opener.open(
                urllib.request.Request(url, headers={"Authorization": f"Bearer {KEY['SITE_KEY']}"})
            ) as page:
                if not (more := json.load(page)["messages"]):
                    return messages
            messages += more
