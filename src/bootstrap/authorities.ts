import { authorityOf, percentEncode } from '../resources/xdstp';
import type { ServerConfig } from '../rpc/server-config';
import type { Log } from '../util/log';
import { quote } from '../util/text';
import { Field } from './field';
import { readServers } from './servers';

/** An entry of `authorities` (gRFC A47). */
export interface AuthorityConfig {
  /** The Listener's name for `xds://authority/name`. */
  readonly listenerTemplate: string;
  /** Empty means the top-level servers. */
  readonly servers: readonly ServerConfig[];
  readonly fallbackOnReachabilityOnly: boolean;
}

function readAuthority(name: string, field: Field, log: Log): AuthorityConfig {
  const prefix = `xdstp://${percentEncode(name).replaceAll('/', '%2F')}/`;
  const template = field.get('client_listener_resource_name_template');
  const listenerTemplate = template.string() || `${prefix}envoy.config.listener.v3.Listener/%s`;
  if (!/^xdstp:\/\/[^/?#]*\//.test(listenerTemplate) || authorityOf(listenerTemplate) !== name) {
    throw template.error(`must start with ${quote(prefix)}`);
  }
  const knob = field.get('fallback_on_reachability_only');
  if (knob.isSet && typeof knob.value !== 'boolean') throw knob.error('must be true or false');
  return {
    listenerTemplate,
    servers: readServers(field.get('xds_servers'), log),
    fallbackOnReachabilityOnly: knob.value === true,
  };
}

export function readAuthorities(field: Field, log: Log): Map<string, AuthorityConfig> {
  return new Map(
    Object.entries(field.object()).map(([name, value]) => [
      name,
      readAuthority(name, new Field(value, `${field.path}[${quote(name)}]`), log),
    ]),
  );
}
