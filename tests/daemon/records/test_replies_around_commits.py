import json

from trajcache.records import Decision


def test_files_that_are_stored_between_two_replies_leave_both_as_targets(shared_daemon):
    client = shared_daemon.client()
    (branch,) = client.branch(client.empty())
    view = [{"role": "user", "content": "Begin."}]
    for number in range(2):
        step = branch.sh(f"echo {number} > log")
        client.records.add(branch.at(step.index), Decision(view=view, reply=f"echo {number} > log"))
        branch.write_file("given", str(number))
        view = [
            *view,
            {"role": "assistant", "content": f"echo {number} > log"},
            {"role": "user", "content": "ok"},
        ]

    def exported(format):
        return json.loads(
            shared_daemon.trajctl("export", branch.id, "--rights=training", "--format", format).stdout
        )

    assert [each["target"] for each in exported("chat")["trajcache"]["transitions"]] == [True, True]
    assert not any(step.get("is_copied_context") for step in exported("atif")["steps"])
    assert len(exported("episode")["transitions"]) == 2
