#!/bin/sh
# One cached step, with podman as the sandbox: look it up, and on a miss mount, run and commit.
#
#   state=$(examples/containers/podman-step.sh IMAGE_TARGET COMMAND...)
#
# Prints the resulting state id. The command's output goes to standard error, and its exit code is passed on.
# It needs jq. PODMAN replaces the `podman` command, and PODMAN_OPTIONS adds to the options of `podman run`.
set -eu
target=$1
shift
podman=${PODMAN:-podman}
options="--rm --network=none --hostname=sandbox --http-proxy=false --passwd=false ${PODMAN_OPTIONS:-}"
# Results are shared only under the same label, so it names all that could change one.
runtime="podman-$($podman --version | cut -d' ' -f3)-$(echo "$options" | sha256sum | cut -c1-16)"

logs=$(mktemp -d)
mount=
trap '[ -z "$mount" ] || trajctl unmount --discard "$mount"; rm -r "$logs"' EXIT

code=0
if found=$(trajctl lookup "$target" --json --runtime "$runtime" --reuse confirmed --stdout "$logs/out" --stderr "$logs/err" -- "$@"); then
    echo hit >&2
    state=$(printf %s "$found" | jq -r .state)
    code=$(printf %s "$found" | jq -r .result.exit_code)
else
    mount=$(trajctl mount "$target")
    $podman run $options --rootfs "$mount" "$@" >"$logs/out" 2>"$logs/err" </dev/null || code=$?
    if [ "$code" -ge 125 ] && [ "$code" -le 127 ]; then
        # Podman's own failure is no outcome of the command.
        cat "$logs/err" >&2
        exit "$code"
    fi
    echo executed >&2
    state=$(trajctl commit "$mount" --runtime "$runtime" --reuse confirmed --exit-code "$code" \
        --stdout "$logs/out" --stderr "$logs/err" -- "$@")
fi
cat "$logs/out" "$logs/err" >&2
echo "$state"
exit "$code"
