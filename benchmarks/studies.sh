#!/usr/bin/env bash
# The studies of docs/studies.md. Each resumes, and later flags replace earlier ones.
#
#     benchmarks/studies.sh chain [more flags]
set -euo pipefail
study=${1:?Name a study: chain, deep, priors, mountain_car, tv, tv_imagination, returning or control}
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
        --seeds 3 --episodes 250 --stop-at-success "$@"
    ;;
priors)
    compare priors chain-50 --explorers bootstrapped-dqn,dqn --seeds 10 --episodes 250 --stop-at-success "$@"
    ;;
mountain_car)
    for noise in 0 8; do
        compare "mountain_car_$noise" MountainCar-v0 --noise "$noise" --explorers dqn,rnd --task-weight 1 \
            --seeds 10 --episodes 150 "$@"
    done
    ;;
tv)
    compare tv tv-maze-noise tv-maze --learner dqn --seeds 3 --steps 16k \
        --explorers disagreement,prediction-error,icm,rnd,simhash,pseudo-count,reachability,learning-progress "$@"
    ;;
tv_imagination)
    compare tv_imagination tv-maze-noise --learner imagination --explorers disagreement,prediction-error \
        --seeds 3 --steps 32k "$@"
    ;;
returning)
    compare returning trap-chain-30 --explorers go-explore,go-explore-policy --seeds 10 --steps 100k --stop-at-success "$@"
    ;;
control)
    compare control dmc/walker --explorers disagreement,rnd,icm,random --seeds 1 --steps 100k --reward stand walk "$@"
    ;;
*)
    echo "Unknown study: $study" >&2
    exit 2
    ;;
esac
