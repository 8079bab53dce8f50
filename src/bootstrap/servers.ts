import type { ServerFeatures } from '../resources/server-features';
import type { ServerConfig } from '../rpc/server-config';
import { XdsError } from '../util/errors';
import type { Log } from '../util/log';
import { fold, quote } from '../util/text';
import { readCallCredentials } from './call-credentials';
import { readChannelCredentials } from './credentials';
import type { Field } from './field';
import { readServerUri } from './server-uri';

type ApiType = ServerConfig['apiType'];

function toApiType(name: string, refuse: (problem: string) => Error): ApiType | undefined {
  const folded = fold(name);
  if (!folded) return undefined;
  if (folded === 'grpc') return 'GRPC';
  if (folded === 'deltagrpc') return 'DELTA_GRPC';
  throw refuse(`is ${quote(name)}; it must be GRPC or DELTA_GRPC`);
}

/** The variable wins, because a mesh's agent often writes the file. */
export function apiTypeOverride(): ApiType | undefined {
  return toApiType(
    process.env.XDS_MESH_API_TYPE ?? '',
    problem => new XdsError('BOOTSTRAP_INVALID', `XDS_MESH_API_TYPE ${problem}`),
  );
}

function readApiType(field: Field): ApiType {
  return apiTypeOverride() ?? toApiType(field.string(), problem => field.error(problem)) ?? 'GRPC';
}

function readFeatures(field: Field): ServerFeatures {
  // Features that we don't know are ignored, whatever their JSON type (gRFC A30).
  const names = field.list().map(({ value }) => (typeof value === 'string' ? fold(value) : ''));
  const has = (name: string): boolean => names.includes(fold(name));
  return {
    ignoreResourceDeletion: has('ignore_resource_deletion'),
    failOnDataErrors: has('fail_on_data_errors'),
    // gRFC A88 spells it both ways.
    resourceTimerIsTransient:
      has('resource_timer_is_transient_error') || has('resource_timer_is_transient_failure'),
    trusted: has('trusted_xds_server'),
  };
}

/** An `xds_servers` list, in order of preference. */
export function readServers(field: Field, log: Log): ServerConfig[] {
  return field.list().map(server => {
    const config: ServerConfig = {
      uri: readServerUri(server.get('server_uri')),
      apiType: readApiType(server.get('api_type')),
      credentials: readChannelCredentials(server.get('channel_creds'), log),
      features: readFeatures(server.get('server_features')),
    };
    const calls = server.get('call_creds');
    if (calls.list().length === 0) return config;
    return { ...config, callCredentials: readCallCredentials(calls, config.credentials, log) };
  });
}
