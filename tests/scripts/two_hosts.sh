#!/bin/sh
# usage: unshare --map-root-user --net --mount two_hosts.sh firewall|ipv6 COMMAND...
# Runs COMMAND as two ranks, each on a host of its own. The hosts are network namespaces with no way out.
set -eu
network=$1
shift
export MASTER_ADDR=master MASTER_PORT=29500 WORLD_SIZE=2 GLOO_SOCKET_IFNAME=fast

mount -t tmpfs none /run
ip netns add worker
on_worker() { ip netns exec worker "$@"; }
for link in fast slow; do
    ip link add "$link" type veth peer name "$link" netns worker
done
for link in lo fast slow; do
    ip link set "$link" up
    on_worker ip link set "$link" up
done
ip address add 198.51.100.1/24 dev fast
on_worker ip address add 198.51.100.2/24 dev fast

if [ "$network" = firewall ]; then
    ip address add 192.0.2.1/24 dev slow
    on_worker ip address add 192.0.2.2/24 dev slow
    on_worker ip rule add priority 1 to 192.0.2.1 ipproto tcp dport "$MASTER_PORT" table main
    on_worker ip rule add priority 2 to 192.0.2.1 prohibit
    ip rule add priority 1 to 192.0.2.2 ipproto tcp sport "$MASTER_PORT" table main
    ip rule add priority 2 to 192.0.2.2 prohibit
    for_itself=192.0.2.1 for_worker=192.0.2.1
else
    ip address add 2001:db8::1/64 dev slow nodad
    on_worker ip address add 2001:db8::2/64 dev slow nodad
    for_itself=127.0.1.1 for_worker=2001:db8::1
fi
printf '127.0.0.1 localhost\n%s master\n' "$for_itself" >master.hosts
printf '127.0.0.1 localhost\n%s master\n' "$for_worker" >worker.hosts

RANK=1 on_worker sh -c 'mount --bind worker.hosts /etc/hosts && exec "$@"' - "$@" &
worker=$!
RANK=0 unshare --mount sh -c 'mount --bind master.hosts /etc/hosts && exec "$@"' - "$@"
wait "$worker"
