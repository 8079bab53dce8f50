// Endpoints that are sent apart from their ClusterLoadAssignment (LEDS, gRFC A95).
import * as wire from '../../wire/config';
import { envoy } from '../../wire/generated/leds';
import { typeNameOf } from '../../wire/scalars';
import type { Endpoint } from '../model/clusters';
import { wrongType } from '../type-url';
import type { Validation } from '../validation';
import { validateEndpoint } from './endpoints';

export function decodeEndpoint(bytes: Uint8Array, check: Validation): Endpoint {
  return validateEndpoint(check.decode(wire.endpoint.LbEndpoint, bytes), false, check);
}

export function decodeCollection(bytes: Uint8Array, check: Validation): readonly Endpoint[] {
  const { entries } = check.decode(envoy.config.endpoint.v3.LbEndpointCollection, bytes);
  return check.each('entries', entries, ({ inlineEntry }) =>
    check.within('inline_entry.resource', () => {
      const any = inlineEntry?.resource ?? check.reject('', 'is required');
      if (typeNameOf(any.type_url) !== 'envoy.config.endpoint.v3.LbEndpoint') {
        check.reject('', wrongType(any.type_url, 'not LbEndpoint'));
      }
      return decodeEndpoint(any.value, check);
    }),
  );
}
