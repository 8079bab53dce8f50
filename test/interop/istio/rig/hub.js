'use strict';

// The process that holds the hub's network namespace. It is the cluster's DNS server, and relays
// Unix sockets to the control plane's ports. With `--owned` it ends the rig when its input closes,
// which the kernel sees to however the owner dies.
//
//   node hub.js FOLDER [--owned] [--temporary]

const { execFileSync } = require('node:child_process');
const dgram = require('node:dgram');
const fs = require('node:fs');
const net = require('node:net');
const { pipeline } = require('node:stream');
const { dnsAnswer, dnsQuestion } = require('../../../support/dns-message');
const { API_PORT, Kubernetes, relayOf, slicesOf } = require('./kubernetes');
const { HUB_IP, ISTIODS, SERVICE_RANGE } = require('./network');
const { Processes } = require('./processes');

const [folder, ...flags] = process.argv.slice(2);
const kubernetes = new Kubernetes(folder);
const SERVICE_NAME = /^(?:([\w-]+)\.)?([\w-]+)\.([\w-]+)\.svc\.cluster\.local$/;
const TTL_SECONDS = 5;

async function serviceAddresses(hostname, name, namespace) {
  const { spec } = (await kubernetes.get(`/api/v1/namespaces/${namespace}/services/${name}`)) ?? {};
  if (!spec) return undefined;
  if (spec.clusterIP !== 'None') {
    if (hostname) return undefined;
    return spec.externalName ? addressesOf(spec.externalName) : [spec.clusterIP];
  }
  const slices = await kubernetes.list(slicesOf({ name, namespace }));
  const found = slices
    .flatMap(slice => slice.endpoints ?? [])
    .filter(each => each.conditions.ready)
    .map(({ addresses: [ip], hostname = ip.replaceAll('.', '-') }) => ({ ip, hostname }))
    .filter(each => !hostname || each.hostname === hostname);
  return found.length > 0 ? found.map(each => each.ip).sort() : undefined;
}

async function addressesOf(name) {
  const names = JSON.parse(fs.readFileSync(`${folder}/names.json`, 'utf8'));
  if (Object.hasOwn(names, name)) return names[name];
  if (name.endsWith('.cluster.local')) {
    const match = SERVICE_NAME.exec(name);
    return match ? serviceAddresses(...match.slice(1)) : undefined;
  }
  const entries = await kubernetes.list('/apis/networking.istio.io/v1/serviceentries');
  return entries.find(each => each.spec.hosts.includes(name))?.spec.addresses?.filter(net.isIPv4);
}

if (flags.includes('--owned')) {
  process.stdin.resume().on('close', async () => {
    await new Processes(folder).stopAll(name => name !== 'hub');
    if (flags.includes('--temporary')) fs.rmSync(folder, { recursive: true, force: true });
    process.exit();
  });
}

execFileSync('ip', ['-batch', '-'], {
  input: `link set lo up
    link add br0 address 02:00:00:00:00:01 type bridge
    address add ${HUB_IP}/24 dev br0
    link set br0 up
    route add local ${SERVICE_RANGE} dev lo\n`,
});

const dns = dgram.createSocket('udp4').bind(53, HUB_IP);
dns.on('message', (query, from) =>
  addressesOf(dnsQuestion(query).name).then(
    addresses => dns.send(dnsAnswer(query, addresses, TTL_SECONDS), from.port, from.address),
    console.error,
  ),
);

for (const port of [...ISTIODS.map(each => each.debugPort), API_PORT]) {
  const relay = socket => pipeline(socket, net.connect(port, '127.0.0.1'), socket, () => {});
  net.createServer({ allowHalfOpen: true }, relay).listen(relayOf(folder, port));
}
