import type { Endpoint } from '../model/clusters';
import type { ResourceType } from '../resource-type';

const leds = (): typeof import('./leds') => require('./leds') as typeof import('./leds');

function unnamed(): never {
  throw new Error('its type has no name field, so it must come in a Resource that names it');
}

/** One endpoint of a glob collection. Watch `…/*` for the whole collection. */
export const LbEndpointType: ResourceType<Endpoint> = {
  typeUrl: 'type.googleapis.com/envoy.config.endpoint.v3.LbEndpoint',
  label: 'LbEndpoint',
  fullState: false,
  hasGlobs: true,
  nameOf: unnamed,
  decode: (bytes, check) => leds().decodeEndpoint(bytes, check),
};

/** All the endpoints of one locality. */
export const LbEndpointCollectionType: ResourceType<readonly Endpoint[]> = {
  typeUrl: 'type.googleapis.com/envoy.config.endpoint.v3.LbEndpointCollection',
  label: 'LbEndpointCollection',
  fullState: false,
  nameOf: unnamed,
  decode: (bytes, check) => leds().decodeCollection(bytes, check),
};
