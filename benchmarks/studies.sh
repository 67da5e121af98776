#!/usr/bin/env bash
# The studies of docs/explorers.md. Each resumes.
#
#     benchmarks/studies.sh chain [more flags]
set -euo pipefail
study=${1:?Name a study: chain, deep, mountain_car, tv, returning or control}
shift

compare() {
    local out=$1
    shift
    worldmodel compare --preset cpu --out "runs/studies/$out" "$@"
}

case $study in
chain)
    compare chain chain-10 chain-20 chain-40 chain-60 --explorers epsilon-greedy,count,optimistic \
        --seeds 10 --episodes 3000 --stop-at-success "$@"
    ;;
deep)
    compare deep chain-50 --explorers bootstrapped-dqn,bootstrapped-dqn-no-prior,noisy-nets,dqn,count,disagreement \
        --seeds 10 --episodes 1000 --stop-at-success "$@"
    ;;
mountain_car)
    for noise in 0 8; do
        compare "mountain-car-$noise" MountainCar-v0 --noise "$noise" --explorers dqn,rnd --task-weight 1 \
            --seeds 10 --episodes 300 "$@"
    done
    ;;
tv)
    compare tv tv-maze tv-maze-noise --learner dqn --seeds 5 --steps 40k \
        --explorers disagreement,prediction-error,icm,rnd,simhash,pseudo-count,reachability,learning-progress "$@"
    ;;
returning)
    compare returning trap-chain-30 --explorers go-explore,go-explore-policy --seeds 10 --steps 100k --stop-at-success "$@"
    ;;
control)
    compare control dmc/walker --explorers disagreement,rnd,icm,random --seeds 3 --steps 200k --reward stand walk run flip "$@"
    ;;
*)
    echo "Unknown study: $study" >&2
    exit 2
    ;;
esac
