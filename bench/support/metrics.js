// What is reported, and the goal for each. `judge` turns one round's figures into the one compared.
const { INCUMBENT, OURS, PLAIN } = require('./rig');

const goal = (judge, suffix, comparison, bound) => ({ judge, suffix, comparison, bound });
const timesPlain = bound => goal(of => of[OURS] / of[PLAIN], '× plain', '≤', bound);
const ofPlain = bound => goal(of => of[OURS] / of[PLAIN], '× plain', '≥', bound);
const timesSidecar = bound => goal(of => of[OURS] / of[PLAIN], '× sidecar', '≤', bound);
const timesXds = bound => goal(of => of[OURS] / of[PLAIN], '× xDS', '≤', bound);
const timesLess = bound => goal(of => of[INCUMBENT] / of[OURS], '× less', '≥', bound);
const atMost = bound => goal(of => of[OURS], '', '≤', bound);
const overPlain = bound => goal(of => of[OURS] - of[PLAIN], ' MB over plain', '≤', bound);

const growth = (kind, label) => ({
  [`${kind}Time`]: [`10,000 against 1,000 ${label}: CPU to load`, '×', atMost(12)],
  [`${kind}Memory`]: [`10,000 against 1,000 ${label}: heap`, '×', atMost(12)],
});

/** By name: `[label, unit, goal]`. */
exports.METRICS = {
  startTime: ['Process start to first reply', ' ms', timesPlain(1.3)],
  startMemory: ['Resident memory then', ' MB', overPlain(10)],
  callOneRoute: ['CPU per call, 1 route', ' µs', timesPlain(1.05)],
  callManyRoutes: ['CPU per call, last of 1,000 routes', ' µs', timesPlain(1.05)],
  endpointCpu: ['CPU to replace 1 of 1,000 endpoints', ' ms', timesLess(50)],
  reconnects: ['Needless reconnects then', '', atMost(0)],
  edsCpu: ['CPU for 1 EDS change in 1,000 clusters', ' ms', timesLess(100)],
  cdsCpu: ['CPU for 1 CDS change in 1,000 clusters', ' ms', timesLess(100)],
  channelHeap: ['200 channels: heap for each', ' kB', timesPlain(1.4)],
  requests: ['200 channels: discovery requests', '', atMost(40)],
  closedHeap: ['200 channels: heap left once closed', ' MB', atMost(2)],
  flipTime: ['Route flip to first call; plain is a bare client', ' ms', timesLess(2)],
  flipFailures: ['Route flips: failed calls', '', atMost(0)],
  regexUpdates: ['Regex route updates survived, of 2,000', '', goal(of => of[OURS], '', '≥', 2000)],
  regexHeap: ['Heap growth over them', ' MB', atMost(2)],
  deltaChange: ['Delta: 1 change in 100,000 against 1 in 1,000', '×', atMost(2)],
  watchHeap: ['Heap for a watched, unused cluster', ' kB', atMost(1.5)],
  stallByName: ['Loading 100,000 by name: longest stall', '% of load', atMost(10)],
  stallByWildcard: ['Loading 100,000 by wildcard: longest stall', '% of load', atMost(10)],
  serverCpu: ['Server CPU per call, mTLS and 100 RBAC rules', ' µs', timesPlain(1.1)],
  connectionHeap: ['Server heap growth over 10,000 connections', ' MB', atMost(2)],
  httpServerCpu: ['HTTP server CPU, mTLS, a token and 100 RBAC rules', ' µs', timesPlain(1.3)],
  rulesCpu: ['10,000 against 100 RBAC rules: CPU per request', '×', atMost(1.1)],
  rulesHeap: ['10,000 against 100 RBAC rules: heap per connection', '×', atMost(1.1)],
  httpOneRoute: ['HTTP requests a second, 1 route', '', ofPlain(0.9)],
  httpManyRoutes: ['HTTP requests a second, last of 1,000 routes', '', ofPlain(0.9)],
  agentGet: ['MeshAgent: CPU per GET', ' µs', timesPlain(1.5)],
  agentPost: ['MeshAgent: CPU per POST of 1 kB', ' µs', timesPlain(1.5)],
  agentBulk: ['MeshAgent: CPU for 64 MiB up and down', ' ms', timesPlain(1.5)],
  tcpMessage: ['connect: CPU per small round trip', ' µs', timesPlain(1.1)],
  tcpBulk: ['connect: CPU for 250 MB up and down', ' ms', timesPlain(1.1)],
  tcpOpen: ['connect: CPU to open, use and close', ' µs', timesPlain(2.5)],
  sidecarLatency: ['HTTP median latency; plain is through Envoy', ' µs', timesSidecar(1)],
  sidecarCpu: ['HTTP CPU per request; plain includes Envoy', ' µs', timesSidecar(1)],
  bodyGrowth: ['Gateway peak memory: 1 GiB body over 128 MiB', ' MB', atMost(32)],
  linkerdCall: ['Linkerd CPU per call; plain is our xDS path', ' µs', timesXds(1.1)],
  linkerdReconnects: ['Linkerd: needless reconnects, 1 of 1,000 replaced', '', atMost(0)],
  autoOutside: ['Under auto: CPU per request outside the mesh', ' µs', timesPlain(1.05)],
  autoOutsideConnect: ['The same, with a connection for each', ' µs', timesPlain(1.05)],
  autoMesh: ['Under auto: CPU per request in the mesh', ' µs', timesPlain(1.5)],
  ...growth('routes', 'routes'),
  ...growth('endpoints', 'endpoints'),
  ...growth('clusters', 'clusters'),
  ...growth('ttls', 'TTLs'),
};
