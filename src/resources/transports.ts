// Config sources other than plain `ads` and `self`.
import { messageOf } from '../util/errors';
import { listSome, quote } from '../util/text';
import * as wire from '../wire/config';
import type { envoy } from '../wire/generated/config';
import { validateGoogleGrpc, validateMetadataKey, validatePath } from './google-grpc';
import {
  type ApiTransport,
  ConfigSource,
  INITIAL_FETCH_TIMEOUT_MS,
  type ServerRef,
  type Transport,
} from './model/config-source';
import type { Validation } from './validation';

type ApiConfigSource = envoy.config.core.v3.ApiConfigSource;
type GrpcService = envoy.config.core.v3.GrpcService;

const { ApiType } = wire.core.ApiConfigSource;
const ADS: Transport = { kind: 'ads' };
const REQUEST_TIMEOUT_MS = 1000;
const MIN_REFRESH_MS = 20;
const MAX_SERVERS = 100;

function describeSource(message: wire.ConfigSource, check: Validation): ConfigSource {
  const { source: parent, features, rules, admit } = check.context;
  if (message.resourceApiVersion === wire.core.ApiVersion.V2) {
    check.reject('resource_api_version', 'is V2; v3 is needed');
  }
  if (message.initialFetchTimeout && !rules.usesInitialFetchTimeout)
    check.skip('initial_fetch_timeout');
  const transport = message.self ? (parent?.transport ?? ADS) : validateTransport(message, check);
  if (!message.self && transport.kind !== 'ads') {
    try {
      admit?.(transport, features);
    } catch (error) {
      check.reject('', `cannot be used: ${messageOf(error)}`);
    }
  }
  const timeoutMs = check.duration('initial_fetch_timeout', message.initialFetchTimeout);
  const waitMs = timeoutMs ?? INITIAL_FETCH_TIMEOUT_MS;
  const inherited = message.self ? parent?.features : features;
  return new ConfigSource(transport, describe(transport), waitMs, inherited);
}

function validateTransport(message: wire.ConfigSource, check: Validation): Transport {
  const { ads, path, pathConfigSource: file, apiConfigSource: api } = message;
  if (ads) return ADS;
  if (api) return check.within('api_config_source', () => validateApiConfigSource(api, check));
  if (file) {
    const { watchedDirectory: directory } = file;
    const pollField = 'path_config_source.poll_interval';
    const pollMs = check.duration(pollField, file.pollInterval);
    if (pollMs !== undefined && pollMs < 1) check.reject(pollField, 'must be at least 1 ms');
    if (pollMs && directory) check.reject(pollField, 'does not go with watched_directory');
    return {
      kind: 'file',
      pollMs: pollMs && Math.max(pollMs, MIN_REFRESH_MS),
      path: validatePath('path_config_source.path', file.path, check),
      watchedDirectory: directory
        ? validatePath('path_config_source.watched_directory.path', directory.path, check)
        : undefined,
    };
  }
  if (path == null) {
    check.reject('', 'needs `ads`, `self`, `api_config_source` or `path_config_source`');
  }
  return { kind: 'file', path: validatePath('path', path, check), watchedDirectory: undefined };
}

export function validateApiConfigSource(message: ApiConfigSource, check: Validation): ApiTransport {
  const { apiType, clusterNames, grpcServices } = message;
  if (message.transportApiVersion === wire.core.ApiVersion.V2) {
    check.reject('transport_api_version', 'is V2; v3 is needed');
  }
  const kind = ApiType[apiType];
  if (kind !== 'GRPC' && kind !== 'DELTA_GRPC' && kind !== 'REST') {
    const actual = apiType ? (kind ?? apiType) : 'not set';
    check.reject('api_type', `is ${actual}; it must be GRPC, DELTA_GRPC or REST`);
  }
  const [used, other, count, otherCount] =
    kind === 'REST'
      ? (['cluster_names', 'grpc_services', clusterNames.length, grpcServices.length] as const)
      : (['grpc_services', 'cluster_names', grpcServices.length, clusterNames.length] as const);
  if (otherCount > 0) check.reject(other, `does not go with ${kind}, which takes ${used}`);
  if (count === 0) check.reject(used, `is required for ${kind}`);
  if (count > MAX_SERVERS) check.reject(used, `is over the limit of ${MAX_SERVERS} servers`);

  if (kind !== 'REST') {
    if (message.refreshDelay) check.skip('refresh_delay');
    if (message.requestTimeout) check.skip('request_timeout');
    const servers = check.each(used, grpcServices, service =>
      validateManagementServer(service, check),
    );
    const nodeOnFirstMessageOnly = message.setNodeOnFirstMessageOnly;
    return { kind, servers, nodeOnFirstMessageOnly, refreshMs: 0, requestTimeoutMs: 0 };
  }
  const refreshMs =
    check.duration('refresh_delay', message.refreshDelay) ??
    check.reject('refresh_delay', 'is required for REST');
  const requestTimeoutMs =
    check.duration('request_timeout', message.requestTimeout) ?? REQUEST_TIMEOUT_MS;
  if (requestTimeoutMs === 0) check.reject('request_timeout', 'must be above zero');
  const servers = check.each(used, clusterNames, cluster => ({
    cluster: cluster || check.reject('', 'is empty'),
    authority: '',
    metadata: [],
  }));
  return { kind, servers, refreshMs: Math.max(refreshMs, MIN_REFRESH_MS), requestTimeoutMs };
}

/** For a filter's service, whose connections are not ours alone to set up. */
export function validateGrpcService(message: GrpcService, check: Validation): ServerRef {
  const { channelOptions, ...server } = validateManagementServer(message, check);
  if (channelOptions) {
    check.skip(
      message.envoyGrpc ? 'envoy_grpc.max_receive_message_length' : 'google_grpc.channel_args',
    );
  }
  return server;
}

/**
 * Reads a filter's `grpc_service`. The result is a ConfigSource, because that keeps tokens and keys
 * from being printed, and its description begins with `what`.
 */
export function validateFilterService(
  message: GrpcService,
  what: string,
  check: Validation,
): ConfigSource {
  const server = check.within('grpc_service', () => validateGrpcService(message, check));
  const transport: ApiTransport = {
    kind: 'GRPC',
    servers: [server],
    forFilter: true,
    refreshMs: 0,
    requestTimeoutMs: 0,
  };
  const { admit, features } = check.context;
  try {
    admit?.(transport, features);
  } catch (error) {
    check.reject('grpc_service', `cannot be used: ${messageOf(error)}`);
  }
  const where = 'cluster' in server ? `cluster ${quote(server.cluster)}` : quote(server.targetUri);
  return new ConfigSource(transport, `${what} at ${where}`, 0, features);
}

export function validateManagementServer(message: GrpcService, check: Validation): ServerRef {
  const { envoyGrpc, googleGrpc } = message;
  if (message.timeout) check.skip('timeout');
  if (message.retryPolicy) check.skip('retry_policy');
  const metadata = check.each('initial_metadata', message.initialMetadata, header => {
    const { key, value, rawValue } = header;
    if (rawValue.length > 0) check.refuse('raw_value');
    const name = validateMetadataKey('key', key, check);
    // The value is not quoted, as it is often a token.
    if (!/^[ -~]*$/.test(value)) check.reject('value', 'must be printable ASCII');
    return [name, value] as const;
  });
  if (envoyGrpc) {
    const cluster = envoyGrpc.clusterName || check.reject('envoy_grpc.cluster_name', 'is required');
    const maxBytes = envoyGrpc.maxReceiveMessageLength?.value;
    const channelOptions = maxBytes ? { 'grpc.max_receive_message_length': maxBytes } : undefined;
    return { cluster, authority: envoyGrpc.authority, metadata, channelOptions };
  }
  if (!googleGrpc) check.reject('', 'needs `envoy_grpc` or `google_grpc`');
  return { ...check.within('google_grpc', () => validateGoogleGrpc(googleGrpc, check)), metadata };
}

function describe(transport: Transport): string {
  if (transport.kind === 'ads') return 'ADS';
  if (transport.kind === 'file') return `the file ${quote(transport.path)}`;
  const servers = listSome(transport.servers, server =>
    'cluster' in server ? `cluster ${quote(server.cluster)}` : quote(server.targetUri),
  );
  return `the ${transport.kind} server at ${servers}`;
}

/** Undefined for the client's ADS server. */
export function validateConfigSource(
  field: string,
  source: wire.ConfigSource | null | undefined,
  check: Validation,
): ConfigSource | undefined {
  if (!source) check.reject(field, 'is required');
  const isPlain =
    !source.initialFetchTimeout && source.resourceApiVersion !== wire.core.ApiVersion.V2;
  if (isPlain && source.ads) return undefined;
  if (isPlain && source.self) return check.context.source;
  return check.within(field, () => describeSource(source, check));
}

/** An encoded ConfigSource message, such as a bootstrap's `lds_config`. Even ADS gets a value. */
export function readConfigSource(bytes: Uint8Array, check: Validation): ConfigSource {
  return describeSource(check.decode(wire.core.ConfigSource, bytes), check);
}
