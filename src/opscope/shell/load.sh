# shellcheck shell=bash
# Dumps every Python process that this shell starts from now on. For bash and zsh:
#
#   source load.sh [--output=FOLDER] [--config=FILE] [--format=atb] [--max-size=SIZE]

_opscope_load() {
    local script=$1 output=$PWD config=$PWD/config.json format=opscope max_size='' option value
    shift
    while [ $# -gt 0 ]; do
        option=${1%%=*}
        case $1 in
            -h | --help)
                echo "source load.sh [--output=FOLDER] [--config=FILE] [--format=atb] [--max-size=SIZE]"
                return 0
                ;;
            *=*) value=${1#*=} ;;
            *) case ${2---} in --*) value='' ;; *) value=$2; shift ;; esac ;;
        esac
        shift
        case $value in \~/*) value=$HOME/${value#??} ;; esac # The shell leaves ~ alone after "=".
        case $option in
            --output) output=$value ;;
            --config) config=$value ;;
            --format) format=$value ;;
            --max-size) max_size=$value ;;
            *)
                echo "opscope: \"$option\" is no option of load.sh;" \
                    "use --output, --config, --format or --max-size" >&2
                return 2
                ;;
        esac
        if [ -z "$value" ]; then
            echo "opscope: $option has no value; write $option=VALUE" >&2
            return 2
        fi
    done
    if [ "$format" != opscope ] && [ "$format" != atb ]; then
        echo "opscope: --format: \"$format\" is no format; use opscope or atb" >&2
        return 2
    fi
    if ! printf '%s\n' "${max_size:-1}" | grep -Eiq '^[0-9.]*[1-9][0-9]*(\.[0-9]+)? *([kmgt]i?)?b?$'; then
        echo "opscope: --max-size: \"$max_size\" is not a size; write it as 500MB or 1.5GB" >&2
        return 2
    fi
    case $output in /*) ;; *) output=$PWD/$output ;; esac
    case $config in /*) ;; *) config=$PWD/$config ;; esac
    if ! mkdir -p -- "$output" 2>/dev/null || [ ! -w "$output" ]; then
        echo "opscope: --output: cannot write to \"$output\"; choose another folder" >&2
        return 2
    fi

    local folder
    folder=$(CDPATH='' cd -- "$(dirname -- "$script")" >/dev/null && pwd) || return 2
    # shellcheck source=unload.sh
    . "$folder/unload.sh"
    export OPSCOPE_DUMP_OUTPUT="$output" OPSCOPE_DUMP_CONFIG="$config"
    export OPSCOPE_DUMP_FORMAT="$format" OPSCOPE_DUMP_MAX_SIZE="$max_size"
    export OPSCOPE_DUMP_SITE="$folder/site" PYTHONPATH="$folder/site${PYTHONPATH:+:$PYTHONPATH}"
    echo "opscope: loaded; $config decides what is dumped, into $output" >&2
}

# Sourced with no arguments, a file sees those of its caller, which are not meant for it.
if [ -n "${BASH_VERSION-}" ] && [ "${BASH_SOURCE[0]}" = "$0" ]; then
    echo "opscope: running this changes nothing in your shell; use: source $0" >&2
    exit 2
elif [ -n "${BASH_VERSION-}" ] && [ "${BASH_ARGV[0]-}" = "${BASH_SOURCE[0]}" ]; then
    _opscope_load "${BASH_SOURCE[0]}"
else
    _opscope_load "${BASH_SOURCE[0]:-$0}" "$@"
fi
eval "unset -f _opscope_load; return $?"
