#!/bin/sh
# Build the Dockerfile with buildah, then train the digits example inside the image.
#
# BASE_IMAGE names the base. Without it, one is made with debootstrap, which needs root but no registry.
# IMAGE names the result.
set -eu
cd "$(dirname "$0")/.."

image=${IMAGE:-flyte-distributed}
base=${BASE_IMAGE:-flyte-distributed-base}
# Unlike the default, this works inside another container.
export BUILDAH_ISOLATION="${BUILDAH_ISOLATION:-chroot}"

scratch=$(mktemp -d)
container=
trap 'rm -rf --one-file-system "$scratch"; [ -z "$container" ] || buildah rm "$container" >/dev/null' EXIT

if [ -z "${BASE_IMAGE:-}" ] && ! buildah inspect --type image "$base" >/dev/null 2>&1; then
    debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$scratch/root"
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$scratch/root" /
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet --rm "$container" "$base"
    container=
fi

# pip in the build gets this machine's index, certificates and folder of wheels.
set -- --build-arg "BASE_IMAGE=$base"
for name in PIP_CERT PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_INDEX_URL; do
    value=$(printenv "$name") || continue
    set -- "$@" --build-arg "$name=$value"
    if [ -e "$value" ]; then set -- "$@" --volume "$value:$value:ro"; fi
done
buildah build --layers --tag "$image" "$@" .

container=$(buildah from --pull-never "$image")
user=$(buildah run "$container" id -u)
[ "$user" != 0 ] || { echo "The image runs as root." >&2; exit 1; }
buildah run "$container" pyflyte run digits.py digits
echo "Built $image and ran the example in it as user $user."
