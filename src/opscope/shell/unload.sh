# shellcheck shell=bash
# Undoes load.sh for the processes that this shell starts from now on:
#
#   source unload.sh

if [ -n "${OPSCOPE_DUMP_SITE-}" ]; then
    # Only our own entry goes; whatever was added since stays.
    PYTHONPATH=":${PYTHONPATH-}:"
    PYTHONPATH=${PYTHONPATH/":$OPSCOPE_DUMP_SITE:"/:}
    PYTHONPATH=${PYTHONPATH#:}
    PYTHONPATH=${PYTHONPATH%:}
    [ -n "$PYTHONPATH" ] || unset PYTHONPATH
fi
unset OPSCOPE_DUMP_OUTPUT OPSCOPE_DUMP_CONFIG OPSCOPE_DUMP_FORMAT OPSCOPE_DUMP_MAX_SIZE
unset OPSCOPE_DUMP_SITE OPSCOPE_RUN OPSCOPE_OPTIONS
