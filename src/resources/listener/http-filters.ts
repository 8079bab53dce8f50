// HTTP filter chains and their per-route overrides (gRFC A39).
import { messageOf } from '../../util/errors';
import { quote } from '../../util/text';
import * as wire from '../../wire/config';
import { readName } from '../../wire/fields';
import { typeNameOf } from '../../wire/scalars';
import type { ChainMatcher, Side } from '../model/listener';
import type { FilterConfig, FilterOverrides, HttpFilter, RouteCondition } from '../model/routes';
import { isV2, TYPED_STRUCTS, wrongType } from '../type-url';
import { NONE, type Validation } from '../validation';
import { validateDiscoveredFilter } from './extension-config';

/** The half of a filter's type that the validators use. */
export interface FilterParser<Config = unknown> {
  /** The message name of its configuration in a filter chain. */
  readonly type: string;
  readonly sides: readonly Side[];
  /** Set if it authorizes callers. Neither `is_optional` nor `skipFilters` then waives it inbound. */
  readonly enforcesSecurity?: true;
  /** Set if it only describes traffic. As a network filter, it is then allowed on the way out too. */
  readonly isTelemetry?: true;
  /** It is set for a user's filter, any change to which may be a change to who is let in. */
  readonly mayAuthorize?: true;
  /** Reads `typed_per_filter_config`. It is unset if that takes the same message as a chain does. */
  readonly override?: Pick<FilterParser<Config>, 'type' | 'parse' | 'parseStruct'>;
  /** A table sets this for a type that the user has listed in `skipFilters`. */
  readonly waived?: true;
  parse(bytes: Uint8Array, check: Validation): Config;
  /** Reads a whole TypedStruct, for a type that our schema lacks. */
  parseStruct?(bytes: Uint8Array, check: Validation): Config;
}

/** Finds a filter by the message name of its configuration, and loads it on first use. */
export interface FilterTable {
  get(type: string): FilterParser | undefined;
  /** Reads a Listener's `filter_chain_matcher`, which runs on the filters' own matching. */
  parseChainMatcher(bytes: Uint8Array, check: Validation): ChainMatcher;
  /** Reads one of a route's `dynamic_metadata`, which is about what a filter leaves. */
  parseClaimCondition(bytes: Uint8Array, check: Validation): RouteCondition;
}

/** Where a configuration is: on one side, in any connection manager, or on a route. */
type Place = Side | 'chain' | 'override';

export const ROUTER = 'envoy.extensions.filters.http.router.v3.Router';
export const ISTIO_ALPN = 'istio.envoy.config.filter.http.alpn.v2alpha1.FilterConfig';
export const NO_OVERRIDES: FilterOverrides = Object.freeze(Object.create(null) as FilterOverrides);
/** Matches the names and types of the filters that decide who is let in, whether or not we have them. */
export const MAY_AUTHORIZE = /auth|rbac/i;
const FILTER_CONFIG = 'envoy.config.route.v3.FilterConfig';
/** With an empty configuration in its chain, it acts only on the routes that configure it. */
const LUA = 'envoy.extensions.filters.http.lua.v3.Lua';
const CHECKABLE_HEADER =
  /^x-envoy-(upstream-rq-(per-try-)?timeout-ms|max-retries|retry-(grpc-)?on)$/;

/** It is unset for a router that has its defaults. */
export interface RouterConfig {
  readonly suppressesHeaders: boolean;
  /** The `x-envoy-*` headers whose invalid values fail a request. */
  readonly strictHeaders: readonly string[];
  readonly respectsExpectedTimeout: boolean;
}

export const routerParser: FilterParser<RouterConfig | undefined> = {
  type: ROUTER,
  sides: ['outbound', 'inbound'],
  parse(bytes, check) {
    const message = check.decode(wire.router.Router, bytes);
    const suppressesHeaders = message.suppressEnvoyHeaders;
    const respectsExpectedTimeout = message.respectExpectedRqTimeout;
    const strictHeaders = check.each('strict_check_headers', message.strictCheckHeaders, name =>
      CHECKABLE_HEADER.test(name)
        ? name
        : check.reject('', `is ${quote(name)}, which has no check`),
    );
    if (!suppressesHeaders && !respectsExpectedTimeout && !strictHeaders.length) return undefined;
    return { suppressesHeaders, strictHeaders, respectsExpectedTimeout };
  },
};

export function findParser(type: string, check: Validation): FilterParser | undefined {
  return type === ROUTER ? routerParser : check.context.filters.get(type);
}

/** The router that ends the chain is left out, unless it has settings of its own. */
export function validateHttpFilters(
  messages: readonly wire.HttpFilter[],
  isServer: boolean,
  check: Validation,
): readonly HttpFilter[] {
  const names = new Set<string>();
  const filters: HttpFilter[] = [];
  let ended = false;
  check.each('http_filters', messages, message => {
    const { name } = message;
    if (!name) check.reject('name', 'is required');
    // Envoy allows a repeat, and Istio gives each of a sidecar's RBAC filters the same name.
    if (names.has(name) && check.rules.nacksUnsupported) {
      check.reject('name', `repeats ${quote(name)}`);
    }
    names.add(name);
    const filter = validateHttpFilter(message, isServer, check);
    if (!filter) return;
    if (ended && !filter.waived) check.reject('', 'follows the router, which must be last');
    if (ended) return void filters.push({ ...filter, unsupported: 'follows the router' });
    ended = filter.type === ROUTER;
    if (!ended || (filter.config ?? filter.discovery ?? filter.unsupported)) filters.push(filter);
  });
  // An empty chain implies the router, as it does in @grpc/grpc-js-xds.
  if (!ended && messages.length > 0) {
    check.reject('http_filters', 'must end with the router filter');
  }
  return filters.length > 0 ? filters : NONE;
}

/** Gives undefined for a filter that nobody runs. */
function validateHttpFilter(
  message: wire.HttpFilter,
  isServer: boolean,
  check: Validation,
): HttpFilter | undefined {
  const { name, typedConfig: any, configDiscovery, isOptional, disabled } = message;
  const urls = configDiscovery?.typeUrls ?? (any ? [filterTypeUrl(any, check)] : []);
  const parsers = urls.map(url => findParser(typeNameOf(url), check));
  const guard = parsers.find(parser => parser?.enforcesSecurity);
  // A gRPC client skips an optional filter of the other side, unread (gRFC A39).
  const isSkipped = isOptional && !check.rules.enforcesOptionalFilters;
  const waived =
    !isServer &&
    guard !== undefined &&
    parsers.every(parser => !parser?.sides.includes('outbound')) &&
    (isSkipped || guard.waived === true);
  // One client may serve both sides, and a waiver meant for a target must not let callers in.
  if (guard && findParser((guard.override ?? guard).type, check)?.waived) {
    const type = `has type ${quote(guard.type)}`;
    if (isServer)
      check.reject('typed_config', `${type}, which \`skipFilters\` cannot waive on a server`);
    check.skip('typed_config');
    const unsupported = 'is listed in `skipFilters`, which cannot waive it on a gateway';
    return { name, type: guard.type, config: undefined, disabled, unsupported, waived };
  }
  const read = (): Omit<HttpFilter, 'name'> | undefined =>
    configDiscovery
      ? validateDiscoveredFilter(message, configDiscovery, check)
      : check.within('typed_config', () =>
          parseFilter(any, isServer ? 'inbound' : 'chain', isOptional, check),
        );
  if (!waived) {
    const filter = read();
    return filter && { name, ...filter, disabled: disabled || filter.disabled };
  }
  const { value, problem } = check.containAll(read);
  const invalid = problem && { unsupported: `is invalid: ${problem}` };
  return { name, type: guard.type, config: undefined, ...value, ...invalid, disabled, waived };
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
      if (!disabled && !enables) {
        return check.within('config', () => parseFilter(config, 'override', isOptional, check));
      }
      return { type: '', config: undefined, disabled };
    });
    if (!override) continue;
    overrides ??= Object.create(null) as Record<string, FilterConfig>;
    overrides[name] = override;
  }
  return overrides ?? NO_OVERRIDES;
}

/**
 * Gives undefined for a filter that is skipped: by the user, or as an optional one that we lack.
 * Where `place` is a side, a filter that does not run there counts as one that we lack.
 */
export function parseFilter(
  any: wire.Any | null | undefined,
  place: Place,
  optional: boolean,
  check: Validation,
): FilterConfig | undefined {
  const typeUrl = any ? filterTypeUrl(any, check) : '';
  const type = typeNameOf(typeUrl);
  const known = findParser(type, check);
  const fits =
    place === 'override' || (place === 'chain' ? isHttp(known) : known?.sides.includes(place));
  const filter = fits ? known : undefined;
  if (known?.waived ?? (optional && !filter)) return void check.skip('');
  if (!any) check.reject('', 'is required');
  if (!type || isV2(type)) check.reject('', unsupportedFilter(typeUrl));
  if (filter === routerParser && place === 'override') {
    check.reject('', 'configures the router, which takes no override');
  }
  const { value, problem } = check.contain(() => {
    if (!filter) check.refuse('', unsupportedFilter(typeUrl, known && place));
    const parser = place === 'override' ? (filter.override ?? filter) : filter;
    if (parser.type !== type) {
      check.reject('', wrongType(typeUrl, `but here it needs ${parser.type}`));
    }
    if (parser.parseStruct && isStruct(any)) return parser.parseStruct(any.value, check);
    return parser.parse(configBytesOf(any, type, check), check);
  });
  const config = { type: filter?.type ?? '', config: value, disabled: false };
  if (!problem) return config;
  check.noteFailure(problem);
  return { ...config, disabled: type === LUA && any.value.length === 0, unsupported: problem };
}

/** Whether it may be among a connection manager's filters. */
export function isHttp(parser: FilterParser | undefined): boolean {
  return parser?.sides.some(side => side === 'outbound' || side === 'inbound') ?? false;
}

const PLACES: Partial<Record<Place, string>> = {
  chain: ' as an HTTP filter',
  inbound: ' on a server',
  cluster: ' in a cluster',
  network: ' as a network filter',
};

/** `place` is given for a filter that we have, but not there. */
export function unsupportedFilter(typeUrl: string, place?: Place): string {
  const where = (place && PLACES[place]) ?? '';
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

/** The configuration as a message of its own type, even if it came as JSON in a TypedStruct. */
export function configBytesOf(any: wire.Any, type: string, check: Validation): Uint8Array {
  if (!isStruct(any)) return any.value;
  const { encodeFilterStruct } = require('./filter-struct') as typeof import('./filter-struct');
  return encodeFilterStruct(type, any.value, check);
}
