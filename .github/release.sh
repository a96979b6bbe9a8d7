#!/usr/bin/env bash
# Usage: .github/release.sh OWNER/REPO TAG FOLDER
# Builds the Bazel archive, the sdist and the wheel of a tag into FOLDER, and prints the release
# notes. It needs git, openssl, and a python3 that has `build`.
set -euo pipefail
if [ $# != 3 ]; then
  echo "usage: $0 OWNER/REPO TAG FOLDER" >&2
  exit 2
fi
repository=$1 tag=$2 folder=$3
version=${tag#v}
# These two names are the ones in .bcr/source.template.json.
prefix=${repository#*/}-$version
archive=${repository#*/}-$tag.tar.gz

for file in MODULE.bazel py/torchld/__init__.py; do
  stated=$(git show "$tag:$file" | sed -nE 's/^ *_*version_* = "(.*)",?$/\1/p')
  if [ "$stated" != "$version" ]; then
    echo "$file: the version is $stated, but the tag is $tag. Change the file and tag again." >&2
    exit 1
  fi
done

mkdir -p "$folder"
git archive --prefix="$prefix/" --output="$folder/$archive" "$tag"
# The Python packages come from that archive, so that they hold nothing which the tag lacks.
source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT
tar -xzf "$folder/$archive" -C "$source"
python3 -m build --outdir "$folder" "$source/$prefix" >&2

downloads=https://github.com/$repository/releases/download/$tag
cat <<NOTES
For Bazel, add this to \`MODULE.bazel\`:

\`\`\`starlark
bazel_dep(name = "rules_pytorch", version = "$version")
archive_override(
    module_name = "rules_pytorch",
    integrity = "sha256-$(openssl dgst -sha256 -binary "$folder/$archive" | openssl base64)",
    strip_prefix = "$prefix",
    urls = ["$downloads/$archive"],
)
\`\`\`

For the command \`torchld\`, and for Pants and PEX:

\`\`\`sh
pip install $downloads/torchld-$version-py3-none-any.whl
\`\`\`
NOTES
