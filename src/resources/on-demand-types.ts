// The resource types of SRDS and VHDS.
import { readName } from '../wire/scan';
import { decodeScope } from './listener/scoped-routes';
import type { VirtualHost } from './model/routes';
import type { ScopedRouteConfiguration } from './model/scopes';
import type { ResourceType } from './resource-type';
import { decodeVirtualHost } from './route/route-configuration';

export const ScopedRouteConfigurationType: ResourceType<ScopedRouteConfiguration> = {
  typeUrl: 'type.googleapis.com/envoy.config.route.v3.ScopedRouteConfiguration',
  label: 'ScopedRouteConfiguration',
  fullState: true,
  nameOf: readName,
  keyOf: ({ key }) => JSON.stringify(key),
  decode: (bytes, check) => decodeScope(bytes, check),
};

/** Served over Delta only, under names of the form `<route configuration>/<host>`. */
export const VirtualHostType: ResourceType<VirtualHost> = {
  typeUrl: 'type.googleapis.com/envoy.config.route.v3.VirtualHost',
  label: 'VirtualHost',
  fullState: false,
  bodilessIsAbsent: true,
  nameOf: readName,
  decode: decodeVirtualHost,
};
