// Recognises the retired v2 API. Its fields are unknown to our schema, and skipping one such as
// `tls_context` would change a bootstrap's meaning.
import { isV2 } from '../resources/type-url';
import { isObject } from '../util/objects';
import { fold } from '../util/text';
import type { Field } from './field';

const PROBLEM = 'is from the xDS v2 API; v3 is needed';

/** The members of a list that are objects. Anything else is for the reader proper to report. */
function objectsIn(parent: Field, name: string): Field[] {
  const field = parent.get(name);
  return Array.isArray(field.value) ? field.list().filter(({ value }) => isObject(value)) : [];
}

function refuseFields(parent: Field, ...names: string[]): void {
  for (const name of names) if (parent.get(name).isSet) throw parent.get(name).error(PROBLEM);
}

function refuseV2Filter(filter: Field): void {
  refuseFields(filter, 'config');
  const config = filter.get('typed_config');
  const type = isObject(config.value) ? config.value['@type'] : undefined;
  if (typeof type === 'string' && isV2(type)) throw config.error(PROBLEM);
}

export function refuseV2(root: Field): void {
  const statics = root.get('static_resources');
  for (const cluster of objectsIn(statics, 'clusters')) {
    refuseFields(cluster, 'hosts', 'tls_context');
  }
  for (const listener of objectsIn(statics, 'listeners')) {
    for (const chain of objectsIn(listener, 'filter_chains')) {
      refuseFields(chain, 'tls_context');
      objectsIn(chain, 'filters').forEach(refuseV2Filter);
    }
  }
  const version = root.get('dynamic_resources').get('ads_config').get('transport_api_version');
  if (typeof version.value === 'string' && fold(version.value) === 'v2') {
    throw version.error('is V2; v3 is needed');
  }
}
