"""Templates that are built through the SDK and from Dockerfiles."""

import gzip
import os
import random
import re
import signal
import sqlite3
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from e2b import BuildException, SandboxException, Template, wait_for_file, wait_for_port, wait_for_url
from harness import PROGRAM, eventually, output
from image_building import busybox_entries, entry, folder, symlink, tar, write_layout

STAMP = "cat /proc/sys/kernel/random/uuid"  # differs each time that a step really runs


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """It has no tar, useradd, ss or curl."""
    files = [
        *busybox_entries("sh", "cat", "stat", "httpd", "sleep", "id", "yes", "head", "mkdir", "ln", "find"),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\nold:x:1000:1000::/:/bin/sh"),
        entry("etc/skel/.profile", b"export SKELETON=read"),
        folder("real", uid=7),
        entry("usr/local/lib/site/kept"),
        symlink("linked", "real"),
        entry("victim", b"safe"),
        symlink("real/file", "/victim"),
    ]
    return str(write_layout(tmp_path_factory.mktemp("image"), [files], Env=["PATH=/bin", "GIVEN=image"]))


def build(server, template, name, **options):
    """Returns the build, and how many of its steps were cached."""
    lines = []
    built = Template.build(template, name, on_build_logs=lines.append, **options, **server.options)
    return built, [line.message for line in lines].count("cached")


def read(server, template, command):
    with server.create(template) as sandbox:
        return output(sandbox, command).split("\n")


def test_the_sdk_builds_a_template_and_only_what_has_changed_runs_again(server, image, tmp_path):
    (tmp_path / "src/empty").mkdir(parents=True)
    (tmp_path / "src/file").write_text("copied\n")
    (tmp_path / "src/twin").hardlink_to(tmp_path / "src/file")
    (tmp_path / "src/é link").symlink_to("file")
    (tmp_path / "late").write_text("one\n")

    def recipe(ready):
        return (
            Template(file_context_path=tmp_path)
            .from_image(image)
            .set_envs({"PATH": "/opt:$PATH", "TEXT": "'$GIVEN' $(id)"})
            .copy("src/*", "/linked", user="old", mode=0o715)
            .set_workdir("/work")
            .run_cmd(f"{STAMP} >early")
            .copy("late", ".")
            .run_cmd(f"{STAMP} >>late && id -un >>late", user="root")
            .set_start_cmd("sleep 1; echo $SKELETON $PATH $TEXT >started; httpd -f -p 8000", ready)
        )

    first, cached = build(server, recipe(wait_for_port(8000)), "Made", tags=["default", "v1"], memory_mb=256)
    assert cached == 0
    with server.create("made") as sandbox:
        assert sandbox.get_info().template_id == first.template_id
        assert output(sandbox, "echo $(id -un) $PWD $PATH $TEXT") == "user /work /bin"
        assert output(sandbox, "cat /victim '/real/é link' started") == "safecopied\nread /opt:/bin 'image' $(id)"
        facts = output(sandbox, "stat -c '%u %a %h' /real/twin /real/empty; stat -c %u /real /work late").split("\n")
        assert facts == ["1000 715 2", "1000 715 2", "7", "1001", "1001"]
        assert output(sandbox, "echo a >/usr/local/lib/site/new && echo b >/code/new && cat /code/new") == "b"
        route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
        early, late = (httpx.get(f"{server.url}/{name}", headers=route).text.split() for name in ("early", "late"))
    assert late[::2] == ["one", "root"]

    (tmp_path / "late").write_text("two\n")
    second, cached = build(server, recipe(wait_for_url("http://localhost:8000/started?a=b")), "made", memory_mb=192)
    assert (second.template_id, cached) == (first.template_id, 4)
    again = read(server, f"made:{second.build_id}", "cat early late")
    assert again[:2] == [*early, "two"]
    assert again[2] != late[1]
    tags = {tag.tag: tag.build_id for tag in Template.get_tags("made", **server.options)}
    assert tags == {"default": second.build_id, "v1": first.build_id}
    assert read(server, f"{first.template_id}:V1", "cat late") == late
    assert [known.names for known in Template.list(**server.options).next_items()].count(["made"]) == 1
    with pytest.raises(SandboxException, match="tag 'v2' does not exist"):
        server.create("made:v2")
    assert server.request("DELETE", f"/templates/made:{second.build_id}")[0] == 204
    assert [tag.tag for tag in Template.get_tags("made", **server.options)] == ["v1"]
    assert Template.delete("made", **server.options)
    assert not Template.exists("made:v1", **server.options)


def proxy(password):
    return "--build-arg", f"HTTP_PROXY=http://me:{password}@proxy.test"


def test_a_dockerfile_is_built_as_docker_would(server, image, tmp_path):
    (tmp_path / "one").write_text("1\n")
    (tmp_path / "tree/here").mkdir(parents=True)
    (tmp_path / "pack.tgz").write_bytes(gzip.compress(tar([entry("./two", b"2\n", uid=5)])))
    dockerfile = f"""FROM {image}
        ARG WORD=default
        ENV LITERAL='$WORD' BOTH="$WORD $GIVEN"
        WORKDIR app
        COPY one /renamed
        ADD pack.tgz one here/
        COPY --chown=old --chmod=750 tree .
        ARG GIVEN=argument LATER=argument
        ENV LATER=variable
        RUN --mount=type=cache,target=/cache/$WORD,uid=1000 \\
            echo $WORD >word && echo $GIVEN $LATER >seen && mkdir -m 710 /run/service
        COPY one /run/
        USER old
        CMD ["nothing"]
    """
    (tmp_path / "Dockerfile").write_text(dockerfile, encoding="utf-8-sig", newline="\r\n")
    done = server.cli("build", tmp_path, "-t", "filed", "--build-arg", "WORD=a'b", *proxy("secret"), "--memory", 256)
    assert done.returncode == 0, done.stderr
    assert "secret" not in done.stderr
    assert "line 14: CMD is not run" in done.stderr
    assert done.stderr.count("are not kept") == 1
    with server.create(done.stdout.strip()) as sandbox:
        assert output(sandbox, 'echo "$(id -un) $PWD $LITERAL $BOTH [$WORD]"') == "old /app $WORD a'b image []"
        assert output(sandbox, "cat /renamed here/two here/one word") == "1\n2\n1\na'b"
        assert output(sandbox, "stat -c %u here/one here/two; stat -c %a /run/service") == "0\n5\n710"
        assert output(sandbox, "stat -c '%u %a' . here") == "0 755\n1000 750"
        assert output(sandbox, "stat -c '%u %n' /cache/*") == "1000 /cache/a'b"
        assert output(sandbox, "cat seen; echo $GIVEN") == "argument variable\nimage"

    (tmp_path / "Dockerfile").write_text("FROM filed\nRUN :\nRUN cat /app/word; exit 3")
    server.cli("build", tmp_path, "-t", "filed", *proxy("first"))
    failed = server.cli("build", tmp_path, "-t", "filed", *proxy("second"))
    assert (failed.returncode, "\ncached\n" in failed.stderr) == (1, True)
    assert failed.stderr.endswith("line 3: failed to run command 'cat /app/word; exit 3': exit status 3\na'b\n")
    assert read(server, "filed", "cat word") == ["a'b"]


def test_an_ignored_folder_is_not_read(server, image, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\nCOPY . /all/\nCOPY * /all/\nCOPY absent /")
    (tmp_path / ".dockerignore").write_text("volume\n*.md\n!README.md")
    (tmp_path / "volume").mkdir(mode=0)
    unprivileged = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    command = [*unprivileged, PROGRAM, "build", tmp_path, "-t", "unread"]
    options = {"env": {**os.environ, **server.variables}, "capture_output": True, "text": True}
    assert 'line 4: "absent" is not in the context' in subprocess.run(command, check=False, **options).stderr
    (tmp_path / ".dockerignore").unlink()
    assert f"{tmp_path}/volume" in subprocess.run(command, check=False, **options).stderr
    (tmp_path / "volume").rmdir()


# A source, a destination, and the files that result. Each has a folder of its own, with the folder `had` in it.
COPIES = [
    ("tree", "new", "new/a new/sub/b"),
    ("tree/", "./new/", "new/a new/sub/b"),
    ("./tree/.", "new/deep/.", "new/deep/a new/deep/sub/b"),
    ("tree", "had/", "had/a had/sub/b"),
    ("tree/sub", ".", "b"),
    ("tree/sub/", "none/../new//", "new/b"),
    ("tree/a", "new", "new"),
    ("tree/a", "new/deep/", "new/deep/a"),
    ("tree/a", "had", "had/a"),
    ("tree/a", "none/../had", "had/a"),
    ("tree/a", "new/deep/..", "new/a"),
    ("tree/a*", "new/", "new/a"),
]


@pytest.mark.parametrize("way", ["sdk", *(pytest.param(way, marks=pytest.mark.long) for way in ("context", "stage"))])
def test_each_spelling_of_a_copy_puts_its_files_in_place(server, image, tmp_path, way):
    (tmp_path / "tree/sub").mkdir(parents=True)
    for name in "a", "sub/b":
        (tmp_path / "tree" / name).touch()
    flag = "--from=0" if way == "stage" else ""
    lines = [f"FROM {image}", "COPY tree /tree"] if flag else []
    lines += [f"FROM {image}", f"RUN mkdir -p {' '.join(f'/to/{index}/had' for index in range(len(COPIES)))}"]
    expected = set()
    for index, (source, destination, files) in enumerate(COPIES):
        lines.append(f"COPY {flag} {source} /to/{index}/{destination}")
        expected |= {f"/to/{index}/{name}" for name in files.split()}
    (tmp_path / "Dockerfile").write_text("\n".join(lines))
    if way == "sdk":
        build(server, Template(file_context_path=tmp_path).from_dockerfile(str(tmp_path / "Dockerfile")), "spelt")
    else:
        done = server.cli("build", tmp_path, "-t", "spelt")
        assert done.returncode == 0, done.stderr
    assert set(read(server, "spelt", "find /to -type f")) == expected


def test_bad_orders_and_recipes_are_refused_at_once(server):
    opened = server.request("POST", "/v3/templates", {"name": "refused"})[1]
    start = f"/v2/templates/{opened['templateID']}/builds/{opened['buildID']}"

    def steps(*each):
        return {"fromTemplate": "base", "steps": [{"type": verb, "args": args} for verb, *args in each]}

    for path, body, words in [
        ("/v3/templates", {"name": "a b"}, "cannot be a template's name"),
        ("/v3/templates", {"name": "a:"}, "cannot be a template's name"),
        ("/v3/templates", {"name": "a", "tags": [opened["buildID"]]}, "UUID"),
        ("/v3/templates", {"name": "a", "memoryMB": 1}, "memory"),
        ("/v3/templates", {"name": "a", "maxCpuCount": 9}, "one size"),
        (start, {}, "fromImage"),
        (start, {"fromImage": "a", "fromImageRegistry": {"type": "aws"}}, "get-login-password"),
        (start, steps(("RUN", 1)), "steps[0].args must be a list of strings"),
        (start, steps(("RUN", "a"), ("ENV", "a")), "step 2: ENV needs"),
        (start, steps(("RUN", "a\0")), "NUL"),
        (start, steps(("COPY", "a", "b")), "filesHash"),
        (start, steps(("FROM", "a")), '"image" or "template"'),
        (start, {"fromImage": "a", "steps": [{"type": "FROM", "args": [], "fromStage": 1}]}, "an earlier stage"),
        (start, {"fromImage": "a", "steps": [{"type": "COPY", "args": ["a", "b"], "fromStage": 0}]}, "earlier stage"),
        (start, steps(("EXPOSE", "1")), "EXPOSE"),
        (start, steps(*[("RUN", "a")] * 1001), "at most 1000"),
    ]:
        status, reply = server.request("POST", path, body)
        assert (status, words in reply["message"]) == (400, True), reply
    assert not Template.exists("refused", **server.options)


def test_an_upload_needs_its_signature_and_a_fit_archive(server):
    def ask():
        return server.request("GET", f"/templates/any/files/{'b' * 64}")[1]

    url, good = ask()["url"], tar([entry("file", random.Random(1).randbytes(9999))])
    for forged in url.replace("b" * 64, "c" * 64), url.replace("expires=", "expires=9"), url[:-1]:
        assert httpx.put(forged, content=good).status_code == 401
    for archive, words in [
        (b"", "empty"),
        (b"not an archive" * 99, "not a tar file"),
        (gzip.compress(good)[:5000], "truncated"),
        (tar([entry("a/../../b")]), "climbs out"),
        (tar([entry("null", kind=tarfile.CHRTYPE)]), "not a file, a folder or a link"),
        (entry("huge", size=1 << 40)[0].tobuf(), "more than 32768 MiB"),
    ]:
        reply = httpx.put(url, content=archive)
        assert (reply.status_code, words in reply.text) == (400, True), reply.text
    assert not ask()["present"]
    assert httpx.put(url, content=good).status_code == 200
    assert ask()["present"]


def test_a_snapshot_keeps_its_name_even_if_that_is_tags(server, sandbox):
    sandbox.create_snapshot("tags")
    assert server.request("POST", "/v3/templates", {"name": "tags"})[0] == 409
    names = "Tags", "Tags:default", "tags", "tags"
    assert [server.request("DELETE", f"/templates/{name}")[0] for name in names] == [404, 404, 204, 404]


@pytest.mark.long
@pytest.mark.parametrize(
    ("rest", "words"),
    [
        (lambda t: t.run_cmd("id", user="nobody"), "invalid username: 'nobody'"),
        (lambda t: t.run_cmd("yes | head -n 99999; echo last; kill -9 $$"), "exit status 137 .*memory.\n(y\n)+last$"),
        (lambda t: t.run_cmd("echo c >/proc/sysrq-trigger", user="root"), "the guest has crashed|guest hung up"),
        (lambda t: t.copy("test_templates.py", "/victim/below"), "/victim"),
        (lambda t: t.set_start_cmd("echo broken; exit 2", wait_for_file("/never")), "exit status 2\nbroken"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing(server, image, rest, words):
    with pytest.raises(BuildException, match=words):
        build(server, rest(Template().from_image(image)), "failed")
    assert not Template.exists("failed", **server.options)


@pytest.mark.long
def test_stages_pass_their_files_on_and_are_cached(server, image, tmp_path):
    dockerfile = f"""FROM {image} AS first
        ENV OUT=/out
        RUN mkdir -p /out/empty && {STAMP} >/out/stamp && ln /out/stamp /out/twin && yes | head -c 3000000 >/out/big
        FROM first AS unused
        RUN exit 1
        FROM first AS second
        COPY --chown=7:8 --chmod=600 <<END $OUT/
"$GIVEN" \\$GIVEN
END
        FROM scratch
        ENV FOLDER=/out
        COPY --from={image} /bin /bin
        COPY --from=second $FOLDER /got
        COPY --from=0 --chown=9 /out/st?mp /nothing* /linked /some
        COPY --from=second / /all
    """
    (tmp_path / "Dockerfile").write_text(dockerfile)
    first, again = (server.cli("build", tmp_path, "-t", "staged", "--memory", 192) for _ in range(2))
    assert first.returncode == 0, first.stderr
    assert [done.stderr.split("\n").count("cached") for done in (first, again)] == [0, 8]
    with server.create("staged") as sandbox:
        assert output(sandbox, "cat /got/END") == '"image" $GIVEN'
        facts = output(sandbox, "stat -c '%u:%g %a %h %s' /got/END /got/twin /got/big /some/stamp").split("\n")
        assert facts == ["7:8 600 1 15", "0:0 644 2 37", "0:0 644 1 3000000", "9:9 644 1 37"]
        assert output(sandbox, "echo [$OUT] /got/empty /some/* /all/proc/* /all/out/t*") == (
            "[] /got/empty /some/file /some/stamp /all/proc/* /all/out/twin"
        )

    (tmp_path / "Dockerfile").write_text(dockerfile + "COPY --from=first /out/END /")
    assert "line 16: '/out/END' is not in the stage" in server.cli("build", tmp_path, "-t", "staged").stderr
    assert "line 5: failed to run" in server.cli("build", tmp_path, "-t", "staged", "--target", "unused").stderr


@pytest.mark.long
def test_a_system_whose_lib_is_a_link_is_copied_onto_scratch(server, tmp_path):
    files = [*busybox_entries("sh", "stat"), folder("usr/lib"), symlink("lib", "usr/lib"), folder("tmp", mode=0o1770)]
    system = write_layout(tmp_path / "system", [files])
    check = "RUN test -L /lib -a -f /usr/lib/modules/*/modules.dep"
    (tmp_path / "Dockerfile").write_text(f"FROM scratch\nCOPY --from={system} / /\n{check}")
    done = server.cli("build", tmp_path, "-t", "flat", "--memory", 192)
    assert done.returncode == 0, done.stderr
    assert read(server, "flat", "stat -c %a /tmp") == ["1770"]


@pytest.mark.long
def test_no_cache_uploads_again(server, image, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\nCOPY Dockerfile /")
    for modified in 1000, 2000:
        os.utime(tmp_path / "Dockerfile", (modified, modified))
        assert server.cli("build", tmp_path, "-t", "afresh", "--no-cache", "--memory", 192).returncode == 0
    assert read(server, "afresh", "stat -c %Y /Dockerfile") == ["2000"]


@pytest.mark.long
def test_a_copy_that_fills_the_disk_says_so(server, image, tmp_path):
    (tmp_path / "large").write_bytes(random.Random(1).randbytes(12 << 20))
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\nCOPY large /a\nCOPY large /b\nCOPY large /c")
    failed = server.cli("build", tmp_path, "-t", "full", "--disk", 32)
    assert re.search("line [34]: cannot write '/[bc]': No space left on device", failed.stderr), failed.stderr


@pytest.mark.long
def test_builds_at_once_share_a_step_and_skip_cache_runs_all_that_follows(server, image):
    def recipe(skip=False):
        start = Template().from_image(image).run_cmd(f"{STAMP} >a")
        return (start.skip_cache() if skip else start).run_cmd(f"{STAMP} >b").run_cmd(f"{STAMP} >c")

    def stamps(name, skip=False):
        build(server, recipe(skip), name)
        return read(server, name, "cat a b c")

    with ThreadPoolExecutor() as pool:
        left, right = pool.map(stamps, ["left", "right"])
    assert left == right
    forced = stamps("left", skip=True)
    assert [new == old for new, old in zip(forced, left, strict=True)] == [True, False, False]
    assert stamps("right") == forced


@pytest.mark.long
def test_the_sdks_variables_reach_later_builds_and_no_sandbox(server, image, tmp_path):
    build(server, Template().from_image(image).set_envs({"GIVEN": "sdk", "KEPT": "sdk", "SET": "sdk"}), "parent")
    (tmp_path / "Dockerfile").write_text("FROM parent\nENV SET=$SET-docker\nRUN echo $GIVEN $KEPT $SET >/tmp/seen")
    done = server.cli("build", tmp_path, "-t", "child")
    assert done.returncode == 0, done.stderr
    assert read(server, "child", "cat /tmp/seen; echo $GIVEN $KEPT $SET") == ["sdk sdk sdk-docker", "image sdk-docker"]


@pytest.mark.long
def test_a_build_from_a_snapshot_has_its_unsynced_files(server, sandbox):
    sandbox.files.write("fresh", "written")
    build(server, Template().from_template(sandbox.create_snapshot().snapshot_id).run_cmd("cp fresh copy"), "later")
    assert read(server, "later", "cat copy") == ["written"]


@pytest.mark.long
def test_a_tag_of_base_does_not_hide_base(start_server):
    server = start_server()
    assert Template.delete("base", **server.options)
    for tag in "first", "second":
        built, _ = build(server, Template().from_template("base"), f"base:{tag}")
    with server.create() as sandbox:
        assert sandbox.get_info().template_id == built.template_id
    assert {tag.tag for tag in Template.get_tags("base", **server.options)} == {"first", "second"}


@pytest.mark.long
def test_an_endless_build_ends_with_its_client_or_its_server(start_server, image, tmp_path):
    server = start_server("--local-images")
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\nRUN yes")
    for end, words in (lambda client: client.send_signal(signal.SIGINT), "cancelled"), (lambda _: server.stop(), ""):
        command = [server.program, "build", tmp_path, "-t", "endless"]
        environment = {**os.environ, **server.variables}
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as client:
            assert any("is not kept" in line for line in client.stderr)
            end(client)
            assert words in client.stderr.read()
        assert client.returncode == 1
        eventually(lambda: not server.vmms())
    assert server.process.returncode == 0


@pytest.mark.long
def test_builds_outlast_a_kill_and_a_change_of_network_and_go_with_their_template(start_server, image):
    server = start_server("--local-images", "--network", "user")
    layers = set((server.state / "layers").iterdir())
    recipe = Template().from_image(image).run_cmd(f"{STAMP} >a").set_start_cmd("echo up >/dev/shm/up", "true")
    first, _ = build(server, recipe, "lasting")
    before = read(server, "lasting", "cat a /dev/shm/up")
    server.kill()
    server = start_server("--local-images", state=server.state)
    assert Template.get_build_status(first, **server.options).status == "ready"
    assert read(server, "lasting", "cat a /dev/shm/up") == before
    later = [build(server, recipe, "lasting") for _ in range(5)]
    assert {cached for _, cached in later} == {2}
    eventually(lambda: len(Template.list_builds("lasting", **server.options).next_items()) == 5)
    assert not Template.exists(f"lasting:{first.build_id}", **server.options)
    Template.delete("lasting", **server.options)
    eventually(lambda: set((server.state / "layers").iterdir()) == layers)
    server.stop()
    with closing(sqlite3.connect(server.state / "catalog.sqlite")) as catalog:
        assert catalog.execute("SELECT name FROM sources").fetchall() == [("base",)]


@pytest.mark.long
def test_steps_that_no_template_needs_go_past_the_build_cache_size(start_server, image):
    server = start_server("--local-images", "--build-cache", 1)
    kept = Template().from_image(image).run_cmd("head -c 2000000 /dev/urandom >kept")
    build(server, kept, "kept", memory_mb=128)
    failing = Template().from_image(image).run_cmd("head -c 2000000 /dev/urandom >lost").run_cmd("exit 1")
    before = set((server.state / "layers").iterdir())
    with pytest.raises(BuildException):
        build(server, failing, "failing", memory_mb=128)
    eventually(lambda: set((server.state / "layers").iterdir()) <= before)
    assert build(server, kept, "kept", memory_mb=128)[1] == 2
