// Short names for the decoders of active health checks, which the main path leaves as bytes.
import { envoy } from './generated/health-checks';

export const { Cluster } = envoy.config.cluster.v3;
export const { Endpoint } = envoy.config.endpoint.v3;
export const { RequestMethod } = envoy.config.core.v3;
export const { CodecClientType } = envoy.type.v3;

export type HealthCheck = envoy.config.core.v3.HealthCheck;
export type HttpHealthCheck = envoy.config.core.v3.HealthCheck.HttpHealthCheck;
export type Payload = envoy.config.core.v3.HealthCheck.Payload;
