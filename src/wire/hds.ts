// Codecs for the Health Discovery Service.
import * as reports from './generated/hds-reports';
import * as specifiers from './generated/hds-specifiers';

export type ClusterHealthCheck = specifiers.envoy.service.health.v3.ClusterHealthCheck;
export type EndpointHealth = reports.envoy.service.health.v3.EndpointHealth.$Properties;
export type HealthReport = reports.envoy.service.health.v3.EndpointHealthResponse.$Properties;

export const { HealthCheckSpecifier } = specifiers.envoy.service.health.v3;
export const { Capability, HealthCheckRequestOrEndpointHealthResponse: ClientMessage } =
  reports.envoy.service.health.v3;
export const { HealthStatus } = reports.envoy.config.core.v3;
