# A job's BASH_ENV. It runs the inherited one, which may export Airflow's credentials, and then removes those again.
printf -v __torchx_restore 'BASH_ENV=%q' "${BASH_ENV-}" # The file may name itself, as in `export BASH_ENV=~/.bashrc`.
for __torchx_variable in "${!AIRFLOW@}" "${!_AIRFLOW@}"; do
    printf -v __torchx_restore '%s %s=%q' "$__torchx_restore" "$__torchx_variable" "${!__torchx_variable}"
done
[[ ! -e $__torchx_original ]] || . "$__torchx_original"
unset "${!AIRFLOW@}" "${!_AIRFLOW@}"
eval "export $__torchx_restore"
unset __torchx_original __torchx_restore __torchx_variable
