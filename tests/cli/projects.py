"""Sets up a project folder, and runs commands in it as its user would."""

import json
import shlex
import subprocess

from tests.support.commands import command_line


def said(body):
    """The texts that the model was sent, without the runtime's note on what is left."""
    sent = (m["content"] or "" for m in body["messages"] if m["role"] != "system")
    return [text.partition("\n\n[Remaining")[0] for text in sent]


def project(folder, server, agent=""):
    """Write a configuration, and return a function that runs a command with it."""
    (folder / "hercules.toml").write_text(
        f'[agent]\n{agent}\n[model]\nbase_url = "{server.url}"\nname = "m"\nmax_retries = 0\n'
    )
    return lambda *words, input="": command_line(*words, cwd=folder, input=input)


def listed(command, *flags):
    return [json.loads(line) for line in command("runs", "--json", *flags).stdout.splitlines()]


def paste(printed, word, folder, text="TEXT"):
    """Run the suggested command that has `word` in it."""
    line = next(it for it in printed.splitlines() if it.startswith("  ") and word in it)
    words = [it.replace("TEXT", text) for it in shlex.split(line)]
    return subprocess.run(
        words, cwd=folder, input="", capture_output=True, encoding="utf-8", timeout=60
    )
