// The filter chains of a socket Listener. Choosing among them is left to whoever uses the Listener.
import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import { fieldsAt, stringAt } from '../../wire/fields';
import { typeNameOf } from '../../wire/scalars';
import type { ConnectionManager, Listener } from '../model/routes';
import { TYPED_STRUCTS, wrongType } from '../type-url';
import type { Validation } from '../validation';
import { CONNECTION_MANAGER, validateConnectionManager } from './connection-manager';
import { validateDiscoveredManager } from './extension-config';
import { SKIPPED_FILTER } from './http-filters';

const FILTER_CHAINS = 3;
const FILTER_CHAIN_MATCH = 1;

export interface Chain {
  /** Its place in the Listener, as a field's path. */
  readonly path: string;
  readonly message: wire.FilterChain;
  /** Whether it takes only the connections that its `filter_chain_match` describes. */
  readonly isSelective: boolean;
  readonly isDefault: boolean;
}

/** A network filter or a listener filter. */
export interface SocketFilter {
  readonly name: string;
  readonly typedConfig?: wire.Any | null;
  readonly configDiscovery?: wire.ExtensionConfigSource | null;
}

export type ChainEnd = Pick<Listener, 'http' | 'discovery'>;

/** Every chain, with the default one last. `bytes` are those that `listener` was decoded from. */
export function chainsOf(listener: wire.Listener, bytes: Uint8Array): Chain[] {
  // A decoded match does not show its skipped fields, so only the bytes tell an empty one.
  const encoded = fieldsAt(bytes, FILTER_CHAINS);
  const chains = listener.filterChains.map((message, index) => ({
    path: `filter_chains[${index}]`,
    message,
    isSelective: fieldsAt(encoded[index] ?? bytes, FILTER_CHAIN_MATCH).some(m => m.length > 0),
    isDefault: false,
  }));
  const message = listener.defaultFilterChain;
  if (message) {
    chains.push({ path: 'default_filter_chain', message, isSelective: false, isDefault: true });
  }
  return chains;
}

/** The message name of a filter's configuration, even inside a TypedStruct. */
function filterTypeOf(any: wire.Any): string {
  const type = typeNameOf(any.type_url);
  return TYPED_STRUCTS.includes(type) ? typeNameOf(stringAt(any.value, 1)) : type;
}

/** The types that its configuration may have: one, unless that comes by ECDS. */
export function filterTypesOf(filter: SocketFilter): string[] {
  if (filter.typedConfig) return [filterTypeOf(filter.typedConfig)];
  return filter.configDiscovery?.typeUrls.map(typeNameOf) ?? [];
}

export function isNetworkRbac(filter: SocketFilter): boolean {
  return filterTypesOf(filter).includes('envoy.extensions.filters.network.rbac.v3.RBAC');
}

export function hasConnectionManager({ message }: Chain): boolean {
  return message.filters.some(filter => filterTypesOf(filter).includes(CONNECTION_MANAGER));
}

/** A filter that we cannot run may be all that guards a route, so only the user can waive it. */
export function validateUnknownFilter(filter: SocketFilter, check: Validation): void {
  const types = filterTypesOf(filter);
  if (types.length === 0) check.reject('', `(${quote(filter.name)}) needs a typed_config`);
  const needed = types.find(type => check.context.filters.get(type) !== SKIPPED_FILTER);
  if (needed === undefined) return check.skip('');
  check.reject(
    filter.typedConfig ? 'typed_config' : 'config_discovery',
    wrongType(needed, 'which is not supported; list it in `skipFilters` to go without it'),
  );
}

/** Validates a chain that must end in an HTTP connection manager, given inline or by ECDS. */
export function validateHttpChain({ path, message }: Chain, check: Validation): ChainEnd {
  return check.within(path, () => {
    let end: ChainEnd | undefined;
    check.each('filters', message.filters, filter => {
      if (end) check.reject('', 'follows the HTTP connection manager, which must be last');
      const { name, typedConfig: any, configDiscovery } = filter;
      if (any && configDiscovery) {
        check.reject('config_discovery', 'cannot be set together with typed_config');
      }
      const discovery = configDiscovery && validateDiscoveredManager(name, configDiscovery, check);
      if (discovery) {
        end = { http: undefined, discovery };
      } else if (any && filterTypeOf(any) === CONNECTION_MANAGER) {
        end = { http: check.within('typed_config', () => validateManager(any, check)) };
      } else {
        validateUnknownFilter(filter, check);
      }
    });
    return end ?? check.reject('filters', 'must end with an HTTP connection manager');
  });
}

function validateManager(any: wire.Any, check: Validation): ConnectionManager {
  if (typeNameOf(any.type_url) === CONNECTION_MANAGER) {
    return validateConnectionManager(any.value, check);
  }
  const { encodeFilterStruct } = require('./filter-struct') as typeof import('./filter-struct');
  return validateConnectionManager(encodeFilterStruct(CONNECTION_MANAGER, any.value, check), check);
}
