// A proxy's Listener as a target. A call has no downstream connection to match a chain against.
import { listSome, quote } from '../../util/text';
import type * as wire from '../../wire/config';
import type { Listener } from '../model/routes';
import { isV2, wrongType } from '../type-url';
import type { Validation } from '../validation';
import { demandsOf, hasChooser } from './connection-demands';
import {
  type Chain,
  chainsOf,
  filterTypesOf,
  hasConnectionManager,
  validateHttpChain,
  validateUnknownFilter,
} from './filter-chains';

/**
 * Listener filters that only learn about a caller's connection, by message name or by their own.
 */
const INSPECTORS =
  /^envoy\.(extensions\.)?filters\.listener\.(tls_inspector|http_inspector|original_dst|proxy_protocol)(\.v3\.\w+)?$/;

/** One that has no use as a target, such as a TCP proxy, is still valid, and so is accepted. */
export function validateSocketListener(
  message: wire.Listener,
  bytes: Uint8Array,
  check: Validation,
): Listener {
  const { name } = message;
  const isChosenForUs = hasChooser(bytes);
  const chains = chainsOf(message, bytes).map(chain =>
    isChosenForUs && !chain.isDefault ? { ...chain, isSelective: true } : chain,
  );
  const candidates = chains.filter(hasConnectionManager);
  const chosen = choose(candidates);
  for (const chain of chains) if (chain !== chosen) check.skip(chain.path);
  if (!chosen) {
    const unusable = candidates.length > 0 ? ambiguity(candidates) : lackOfManager(chains, check);
    return { name, http: undefined, unusable };
  }
  if (chosen.isSelective && !isChosenForUs) check.skip(`${chosen.path}.filter_chain_match`);
  if (chosen.message.transportSocket) check.skip(`${chosen.path}.transport_socket`);
  if (chosen.message.useProxyProto) check.skip(`${chosen.path}.use_proxy_proto`);
  check.each('listener_filters', message.listenerFilters, filter => {
    if (INSPECTORS.test(filterTypesOf(filter)[0] ?? filter.name)) check.skip('');
    else validateUnknownFilter(filter, check);
  });
  const { http, discovery } = validateHttpChain(chosen, check);
  const choosesChain = chains.length > 1 || chosen.isSelective || isChosenForUs;
  const connection = demandsOf(message, choosesChain, chosen, check);
  if (!connection) return discovery ? { name, http, discovery } : { name, http };
  if (discovery) return { name, http, discovery: { ...discovery, connection } };
  return { name, http: http && { ...http, settings: { ...http.settings, connection } } };
}

/** The only one, or else the one that Envoy gives a connection that nothing singles out. */
function choose(candidates: readonly Chain[]): Chain | undefined {
  if (candidates.length === 1) return candidates[0];
  const open = candidates.filter(chain => !chain.isSelective && !chain.isDefault);
  if (open.length > 1) return undefined;
  return open[0] ?? candidates.find(chain => chain.isDefault);
}

function ambiguity({ length }: readonly Chain[]): string {
  return (
    `has ${length} filter chains with an HTTP connection manager, and only a caller's ` +
    'connection could choose among them'
  );
}

function lackOfManager(chains: readonly Chain[], check: Validation): string {
  const found = new Set<string>();
  for (const { path, message } of chains) {
    check.each(`${path}.filters`, message.filters, filter => {
      const [type = ''] = filterTypesOf(filter);
      if (isV2(type)) check.reject('typed_config', wrongType(type, ''));
      found.add(type || filter.name);
    });
  }
  const others = found.size > 0 ? `, only ${listSome([...found], quote)}` : '';
  return `has no HTTP connection manager${others}`;
}
