# Runs SCRIPT with each WORD in a variable of its own, from TORCHX_WORD_0 on.
# Arguments: SCRIPT -- WORD...
script=$1 number=0
shift 2
for word; do
    export "TORCHX_WORD_$number=$word"
    number=$((number + 1))
done
exec "$script"
