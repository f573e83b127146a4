"""The same mistake gets the same refusal from every command, and costs nothing."""

import json
import sys

import pytest

from hercules_trio import ConfigError, ModelError, sync
from hercules_trio.cli._flags import configuration_from, read_schema, with_flags
from hercules_trio.cli._parser import build_parser
from hercules_trio.config._build import build_agent
from hercules_trio.testing import ScriptedModel
from tests.support.commands import command_line
from tests.support.provider import completion

MODEL = ("--base-url", "http://model.invalid/v1", "--model", "m")
NO_SERVERS = '{"mcpServers": {}}'


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("run hi --timout 3", "unknown flag --timout; did you mean --timeout?"),
        ("batch a --out b --max-cost 1", "unknown flag --max-cost; did you mean --max-cost-usd?"),
        ("run hi there", "too many arguments: quote the prompt"),
        ("runs ticket-7", "too many arguments"),
        ("resume --run-id ticket-7", "unknown flag --run-id: give the id alone"),
        ("cancel --run-id ticket-7", "unknown flag --run-id: give the id alone"),
        ("chat --run-id ticket-7", "unknown flag --run-id"),
    ],
)
def test_words_that_a_command_does_not_know(words, said):
    with pytest.raises(ConfigError) as caught:
        build_parser().parse_args(words.split())
    assert str(caught.value).replace(" (see --help)", "") == said


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("replay --fail-on-change ticket-7", "invalid choice: 'ticket-7'"),
        ("replay ticket-7 --fail-on-change", "expected one argument"),
        ("replay --last 5 --total-cost-usd 1", r"only batch takes.*\[accounts.NAME\]"),
    ],
)
def test_mistakes_in_the_flags_of_replay(words, said):
    with pytest.raises(ConfigError, match=said):
        build_parser().parse_args(words.split())


@pytest.mark.parametrize("name", ["write_file", "edit_file"])
def test_a_tool_that_writes_points_to_the_workspace(name):
    arguments = build_parser().parse_args(["run", "hi", "--no-config", "--tool", name])
    with pytest.raises(ConfigError, match="give --workspace"):
        build_agent(configuration_from(arguments))


def test_an_error_about_a_setting_names_its_flag(tmp_path):
    done = command_line("run", "hi", *MODEL, "--context-tokens", "1", cwd=tmp_path, input="")
    assert done.stderr.endswith("(see --context-tokens)\n")
    assert with_flags("Check base_url.") == "Check base_url. (see --base-url)"
    about_a_file = "[temporal]: api_key_env takes a name"
    assert with_flags(about_a_file, build_parser().parse_args(["run", "hi"])) == about_a_file


def test_an_error_that_asks_a_question_gets_no_full_stop():
    def down(request):
        raise ModelError("Is it running?", kind="auth")

    with sync.Agent(ScriptedModel([down])) as agent:
        assert "Is it running? No tool call finished." in agent.handle("Hi.").detail


@pytest.mark.parametrize(
    ("words", "what"),
    [
        (["run", "hi", *MODEL, "--store", "it", "--save", "./it"], "the store"),
        (["run", "hi", *MODEL, "--config", "it", "--save", "it"], "the configuration"),
        (["run", "hi", *MODEL, "--attach", "it", "--save", "it"], "an attachment"),
        (["resume", "r", "--store", "it", "--save", "it"], "the store"),
        (["show", "it", "--svg", "it"], "the result"),
    ],
)
def test_no_output_replaces_an_input(words, what, tmp_path):
    (tmp_path / "it").write_text("# Precious.\n")
    done = command_line(*words, cwd=tmp_path)
    assert (done.returncode, f"would replace {what}" in done.stderr) == (2, True), done.stderr
    assert (tmp_path / "it").read_text() == "# Precious.\n"


@pytest.mark.parametrize(
    ("flag", "text", "what"),
    [("--config", "[agent]\n", "the configuration"), ("--mcp-config", NO_SERVERS, "the MCP file")],
)
def test_no_output_replaces_an_input_that_a_run_remembers(flag, text, what, provider, tmp_path):
    (tmp_path / "it").write_text(text)
    model = "--base-url", provider(completion("ok")).url, "--model", "m"
    done = command_line("run", "hi", *model, flag, "it", "--run-id", "r", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    done = command_line("resume", "r", "--save", "it", cwd=tmp_path)
    assert (done.returncode, f"would replace {what}" in done.stderr) == (2, True), done.stderr
    assert (tmp_path / "it").read_text() == text


def test_a_conversation_is_not_continued_in_a_store_that_is_missing(tmp_path):
    done = command_line("chat", "--continue", "--store", "typo.db", *MODEL, cwd=tmp_path, input="")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])


def test_a_schema_file_with_a_reference_to_nothing(tmp_path):
    schema = {"properties": {"a": {"$ref": "#/$defs/a"}}}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema))
    with pytest.raises(ConfigError, match=r"has a \$ref to #/\$defs/a, which"):
        read_schema(path)
    path.write_text(json.dumps(schema := schema | {"$defs": {"a": False}}))
    assert read_schema(path) == schema


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["run", "go", "--root", "nowhere"], "--root nowhere is not a folder"),
        (["run", "go", "--drop-skill"], "--drop-skill goes with --history"),
        (["chat", "--drop-skill"], "--drop-skill goes with --continue"),
        (["serve", "--description", "Helps."], "--description goes with --mcp"),
        (["run", "go", "--encoding", "cp1252"], "--encoding goes with --attach"),
        (["run", "M\udcfcller"], "the prompt is not UTF-8"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(tmp_path, words, complaint):
    done = command_line(*words, cwd=tmp_path, input="")
    assert (done.returncode, complaint in done.stderr) == (2, True)


def test_an_attachment_in_a_code_page_needs_its_encoding(provider, tmp_path):
    (tmp_path / "a.txt").write_bytes("Müller owes £500".encode("cp1252"))
    server = provider(completion("Noted."))
    command = "run", "Read.", "--attach", "a.txt", "--base-url", server.url, "--model", "m"
    assert "--encoding cp1252" in command_line(*command, cwd=tmp_path).stderr
    assert command_line(*command, "--encoding", "cp1252", cwd=tmp_path).returncode == 0
    [body] = server.bodies
    assert "Müller owes £500" in body["messages"][-1]["content"]


def test_each_mcp_file_adds_to_the_others(tmp_path):
    for name in "abc":
        server = {"command": sys.executable, "args": ["-m", "mcp_server_time"]}
        (tmp_path / f"{name}.json").write_text(json.dumps({"mcpServers": {name: server}}))
    (tmp_path / "hercules.toml").write_text('[agent]\nmcp_config = "a.json"')
    done = command_line("check", "--mcp-config", "b.json", "--mcp-config", "c.json", cwd=tmp_path)
    assert [f"{name}_convert_time" in done.stdout for name in "abc"] == [True] * 3
