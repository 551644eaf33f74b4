from tests.adapters.conftest import INSIDE


def test_a_deployment_answers_as_swe_rex_does_and_its_shell_forks(user, debian):
    base = user.client.write_file(debian, "/start", "OPENED=${OPENED}once\n").state
    tools = user.write("tools/tool", "uploaded\n").parent
    user.run("python", INSIDE / "rex_session.py", base, tools)
    seen = user.read("seen.json")
    assert seen.pop("drawn") == seen.pop("drawn again")
    assert seen == {
        "carried": ["hello me once\nuploaded\nbold\\xff", 0],
        "failing": ["NonZeroExitCodeError", ["", 3], ["", None]],
        "syntax": ["BashIncorrectSyntaxError", ["tool\n", 0]],
        "timeout": "CommandTimeoutError",
        "interrupt": "so far",
        "typed": ["/tools me True", 0],
        "read": "by hand\n",
        "stuck": "CommandTimeoutError",
        "after": ["hello later once\n", 0],
        "after its end": ["steady\nhello later once\n", 0],
        "absent": ["FileNotFoundError", "FileNotFoundError", "SessionDoesNotExistError"],
        "alone": "1 unset\n",
        "reopened": ["/\n", 0],
        "alive": [True, False],
        "continued": ["hello me once\n/tools\n", 0],
    }


def test_the_page_runs(user, debian):
    user.client.tag("task", debian)
    assert user.follow("swe-agent").splitlines().count("/tmp") == 2
