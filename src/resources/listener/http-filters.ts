// HTTP filter chains and their per-route overrides (gRFC A39).
import { messageOf } from '../../util/errors';
import { quote } from '../../util/text';
import * as wire from '../../wire/config';
import { typeNameOf } from '../../wire/scalars';
import { readName } from '../../wire/scan';
import type { FilterConfig, FilterOverrides, HttpFilter } from '../model/routes';
import { TYPED_STRUCTS, wrongType } from '../type-url';
import { NONE, type Validation } from '../validation';
import { validateDiscoveredFilter } from './extension-config';
import type { FilterParser } from './extensions';
import { keepRbac } from './gateway-rbac';
import { isForProxy } from './gateways';

export const ROUTER = 'envoy.extensions.filters.http.router.v3.Router';
export const RBAC = 'envoy.extensions.filters.http.rbac.v3.RBAC';
const FILTER_CONFIG = 'envoy.config.route.v3.FilterConfig';
export const NO_OVERRIDES: FilterOverrides = Object.freeze(Object.create(null) as FilterOverrides);

export interface HttpFilterParser<Config = unknown> extends FilterParser<Config> {
  /** Reads `typed_per_filter_config`. Unset if that takes the same message as a chain does. */
  readonly override?: FilterParser<Config>;
  /** Clients and servers both run it. */
  readonly bothSides?: true;
}

/** What a filter table gives for a type that the user has asked to skip. */
export const SKIPPED_FILTER: HttpFilterParser = { type: '', parse: () => undefined };

/** Unset for a router that has its defaults. */
export interface RouterConfig {
  readonly suppressesHeaders: boolean;
  /** The `x-envoy-*` headers whose invalid values fail a request. */
  readonly strictHeaders: readonly string[];
  readonly respectsExpectedTimeout: boolean;
}

const CHECKABLE_HEADER =
  /^x-envoy-(upstream-rq-(per-try-)?timeout-ms|max-retries|retry-(grpc-)?on)$/;

export interface FilterChain {
  readonly filters: readonly HttpFilter[];
  /** Set if an RBAC filter was left out, which a client may do and a gateway may not. */
  readonly unenforced: string | undefined;
  readonly suppressEnvoyHeaders: boolean;
}

export function validateFilterChain(
  messages: readonly wire.HttpFilter[],
  check: Validation,
): FilterChain {
  let unenforced: string | undefined;
  let suppressEnvoyHeaders = false;
  const names = new Set<string>();
  const filters: HttpFilter[] = [];
  let ended = false;
  check.each('http_filters', messages, message => {
    const { name, typedConfig, configDiscovery, isOptional, disabled } = message;
    if (!name) check.reject('name', 'is required');
    if (names.has(name)) check.reject('name', `repeats ${quote(name)}`);
    names.add(name);
    let filter = configDiscovery
      ? validateDiscoveredFilter(message, configDiscovery, check)
      : check.within('typed_config', () => parseFilter(typedConfig, 'chain', isOptional, check));
    if (check.side !== 'server' && mayBeRbac(message, check)) {
      const kept = keepRbac(message, filter, ended, check);
      if (typeof kept === 'string') unenforced ??= `its RBAC filter ${quote(name)} ${kept}`;
      else filter = kept;
    }
    if (!filter) return;
    if (ended) check.reject('', 'follows the router, which must be last');
    ended = filter.type === ROUTER;
    const options = ended ? (filter.config as RouterConfig | undefined) : undefined;
    suppressEnvoyHeaders = options?.suppressesHeaders === true;
    const readsHeaders = options?.respectsExpectedTimeout || options?.strictHeaders.length;
    if (!ended || configDiscovery || readsHeaders) filters.push({ name, ...filter, disabled });
  });
  // An empty chain implies the router, as it does in @grpc/grpc-js-xds.
  if (!ended && messages.length > 0)
    check.reject('http_filters', 'must end with the router filter');
  return { filters: filters.length ? filters : NONE, unenforced, suppressEnvoyHeaders };
}

function mayBeRbac({ typedConfig, configDiscovery }: wire.HttpFilter, check: Validation): boolean {
  const urls =
    configDiscovery?.typeUrls ?? (typedConfig ? [filterTypeUrl(typedConfig, check)] : []);
  return urls.some(url => typeNameOf(url) === RBAC);
}

export function validateOverrides(
  configs: Readonly<Record<string, wire.Any>>,
  check: Validation,
): FilterOverrides {
  let overrides: Record<string, FilterConfig> | undefined;
  for (const [name, any] of Object.entries(configs)) {
    const override = check.within(`typed_per_filter_config[${quote(name)}]`, () => {
      if (typeNameOf(any.type_url) !== FILTER_CONFIG) {
        return parseFilter(any, 'override', false, check);
      }
      const { config, isOptional, disabled } = check.decode(wire.route.FilterConfig, any.value);
      // To Envoy, an empty `config` turns on a filter that the chain has disabled.
      const enables = check.rules.validatesProxySettings && config?.type_url === '';
      if (disabled || enables) return { type: '', config: undefined, disabled };
      return check.within('config', () => parseFilter(config, 'override', isOptional, check));
    });
    if (!override) continue;
    overrides ??= Object.create(null) as Record<string, FilterConfig>;
    overrides[name] = override;
  }
  return overrides ?? NO_OVERRIDES;
}

const router: HttpFilterParser = {
  type: ROUTER,
  parse(bytes, check): RouterConfig | undefined {
    const message = check.decode(wire.router.Router, bytes);
    const { suppressEnvoyHeaders: suppressesHeaders } = message;
    const { respectExpectedRqTimeout: respectsExpectedTimeout } = message;
    const strictHeaders = check.each('strict_check_headers', message.strictCheckHeaders, name =>
      CHECKABLE_HEADER.test(name)
        ? name
        : check.reject('', `is ${quote(name)}, which has no check`),
    );
    if (!suppressesHeaders && !respectsExpectedTimeout && !strictHeaders.length) return undefined;
    return { suppressesHeaders, strictHeaders, respectsExpectedTimeout };
  },
};

/**
 * Undefined for a filter that is skipped: by the user, or as an optional one that we do not have.
 * An override or a discovered configuration may serve either side, so only a chain's is checked.
 */
export function parseFilter(
  any: wire.Any | null | undefined,
  place: 'chain' | 'override' | 'discovered',
  optional: boolean,
  check: Validation,
): FilterConfig | undefined {
  const typeUrl = any ? filterTypeUrl(any, check) : '';
  const type = typeNameOf(typeUrl);
  const filter = place === 'chain' ? findChainParser(type, check) : findParser(type, check);
  if (filter ? filter === SKIPPED_FILTER : optional) {
    check.skip('');
    return undefined;
  }
  if (!any) check.reject('', 'is required');
  if (!filter) {
    check.reject('', unsupportedFilter(typeUrl, check));
  }
  if (filter === router && place === 'override') {
    check.reject('', 'configures the router, which takes no override');
  }
  const parser = place === 'override' ? (filter.override ?? filter) : filter;
  if (parser.type !== type)
    check.reject('', wrongType(typeUrl, `but here it needs ${parser.type}`));
  let bytes = any.value;
  if (isStruct(any)) {
    const { encodeFilterStruct } = require('./filter-struct') as typeof import('./filter-struct');
    bytes = encodeFilterStruct(type, bytes, check);
  }
  return { type: filter.type, config: parser.parse(bytes, check), disabled: false };
}

export function findParser(type: string, check: Validation): HttpFilterParser | undefined {
  return type === ROUTER ? router : check.context.filters.get(type);
}

/** Clients and servers each have their own filters, and do not know the other's (gRFC A39). */
export function findChainParser(type: string, check: Validation): HttpFilterParser | undefined {
  const parser = findParser(type, check);
  const isServer = check.side === 'server';
  // One client may serve both sides, and a waiver meant for a target must not open a server.
  // Skipping the filter skips its overrides, so theirs is the one type to ask about.
  if (isServer && type === RBAC && findParser(`${RBAC}PerRoute`, check) === SKIPPED_FILTER) {
    check.reject('', 'is RBAC, which `skipFilters` cannot waive on a server');
  }
  if (parser === SKIPPED_FILTER || parser?.bothSides) return parser;
  if (!parser || parser === router || isServer === (parser.type === RBAC)) return parser;
  // A proxy's Listener may have both kinds.
  return isForProxy(check) ? parser : undefined;
}

export function unsupportedFilter(typeUrl: string, check: Validation): string {
  const where = findParser(typeNameOf(typeUrl), check) ? ` on a ${check.side}` : '';
  return wrongType(typeUrl, `which is not supported${where} and not marked \`is_optional\``);
}

const isStruct = (any: wire.Any): boolean => TYPED_STRUCTS.includes(typeNameOf(any.type_url));

/** In a TypedStruct it is the string in field 1, as a resource's name is. */
export function filterTypeUrl(any: wire.Any, check: Validation): string {
  if (!isStruct(any)) return any.type_url;
  try {
    return readName(any.value);
  } catch (error) {
    check.reject('', `is not a valid protobuf message (${messageOf(error)})`);
  }
}
