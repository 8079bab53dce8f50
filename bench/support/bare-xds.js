// The least that an xDS client on grpc-js can do to follow a route flip: it asks for the one route's
// cluster, then for that cluster's one endpoint, and connects. It checks and stores nothing.
const grpc = require('@grpc/grpc-js');
const { core } = require('../../dist/wire/config');
const { fieldsAt, stringAt } = require('../../dist/wire/fields');
const { encodeRequest } = require('../../dist/wire/requests');

const { experimental, connectivityState } = grpc;
const ADS = '/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources';
const [ROUTES, CLUSTERS, ENDPOINTS] = [
  'route.v3.RouteConfiguration',
  'cluster.v3.Cluster',
  'endpoint.v3.ClusterLoadAssignment',
].map(type => `type.googleapis.com/envoy.config.${type}`);

/** Calls `found` with each address that the routes called `name` come to lead to. */
function discover(name, found) {
  const { xds_servers: servers, node } = JSON.parse(process.env.GRPC_XDS_BOOTSTRAP_CONFIG);
  const client = new grpc.Client(servers[0].server_uri, grpc.credentials.createInsecure(), {
    'grpc.enable_http_proxy': 0,
    'grpc.enable_retries': 0,
  });
  const stream = client.makeBidiStreamRequest(ADS, encodeRequest, bytes => bytes);
  const requests = new Map([ROUTES, CLUSTERS, ENDPOINTS].map(typeUrl => [typeUrl, { typeUrl }]));
  const send = (type, change) => stream.write({ ...Object.assign(requests.get(type), change) });
  stream.on('data', response => {
    const type = stringAt(response, 4);
    const [resource] = fieldsAt(response, 2, 2);
    if (type === ROUTES) send(CLUSTERS, { resourceNames: [stringAt(resource, 2, 3, 2, 1)] });
    if (type === CLUSTERS) send(ENDPOINTS, { resourceNames: [stringAt(resource, 1)] });
    if (type === ENDPOINTS) found(addressIn(fieldsAt(resource, 2, 2, 1, 1, 1)[0]));
    send(type, { versionInfo: stringAt(response, 1), responseNonce: stringAt(response, 5) });
  });
  stream.write({ node: { id: node.id }, typeUrl: ROUTES, resourceNames: [name] });
  requests.get(ROUTES).resourceNames = [name];
}

function addressIn(bytes) {
  const { address: host, portValue: port } = core.SocketAddress.decode(bytes);
  return { host, port };
}

class Config {
  static createFromJson = ({ name }) => Object.assign(new Config(), { name });
  getLoadBalancerName = () => 'bare';
  toJsonObject = () => ({ bare: {} });
}

class Balancer {
  constructor(helper) {
    this.helper = helper;
  }

  updateAddressList(_, { name }) {
    discover(name, address => this.moveTo(address));
    return true;
  }

  moveTo(address) {
    const { helper, subchannel: old } = this;
    const subchannel = (this.subchannel = helper.createSubchannel(address, {}));
    const pickResultType = experimental.PickResultType.COMPLETE;
    subchannel.ref();
    subchannel.addConnectivityStateListener((_, __, state) => {
      if (state !== connectivityState.READY) return;
      helper.updateState(state, { pick: () => ({ pickResultType, subchannel }) }, null);
    });
    subchannel.startConnecting();
    helper.updateState(connectivityState.CONNECTING, new experimental.QueuePicker(this), null);
    old?.unref();
  }

  exitIdle() {}
  destroy() {}
  getTypeName = () => 'bare';
}

class Resolver {
  static getDefaultAuthority = () => 'bare';

  constructor({ path }, listener) {
    const loadBalancingConfig = [{ bare: { name: path.replace(/^\//, '') } }];
    const ok = value => ({ ok: true, value });
    this.answer = () => listener(ok([]), {}, ok({ methodConfig: [], loadBalancingConfig }), '');
  }

  updateResolution() {
    process.nextTick(this.answer);
    this.answer = () => {};
  }

  destroy() {}
}

exports.register = () => {
  experimental.registerLoadBalancerType('bare', Balancer, Config);
  experimental.registerResolver('xds', Resolver);
};
