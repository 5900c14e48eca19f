# shellcheck shell=bash
# What the two emulated systems share. They need no root, and install only into a cache folder of their own.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Ends with the status that means "skipped", unless this is x86-64 Debian 12 with the programs named.
require() {
    local program
    if [ "$(uname -m)" != x86_64 ] || ! grep -qs '^12' /etc/debian_version; then
        echo "it needs Debian 12 on x86-64" >&2
        exit 77
    fi
    for program in "$@"; do
        command -v "$program" > /dev/null || { echo "it needs $program" >&2; exit 77; }
    done
}

# unpack FOLDER ARCHITECTURE STATUS PACKAGE...: the packages, and those of their dependencies that the dpkg
# status file does not list.
unpack() {
    local target=$1 architecture=$2 status=$3 state=$1.apt package
    shift 3
    mkdir -p "$state"/{lists,archives}/partial "$target"
    cp "$status" "$state/status"
    local sources=/etc/apt/sources.list.d/debian.sources
    [ -e $sources ] || sources=/etc/apt/sources.list
    local apt=(apt-get -qq -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture"
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
        -o Dir::Etc::SourceParts=/dev/null -o "Dir::Etc::SourceList=$sources" -o Debug::NoLocking=1
        -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" install --yes --reinstall --download-only --no-install-recommends "$@" > /dev/null
    for package in "$state"/archives/*.deb; do dpkg -x "$package" "$target"; done
    rm -r "$state"
}

# install_wheels FOLDER PIP_ARGUMENT...: the base install's dependencies and the test runner, for Python 3.11.
install_wheels() {
    local target=$1 requirements
    shift
    mapfile -t requirements < <(python3 -c 'import sys, tomllib
print(*tomllib.load(open(sys.argv[1], "rb"))["project"]["dependencies"], sep="\n")' "$checkout/pyproject.toml")
    python3 -m pip install --quiet --root-user-action ignore --upgrade --target "$target" \
        --only-binary :all: --python-version 3.11 "$@" "${requirements[@]}" pytest hypothesis
}
