// HTTP filter chains and their per-route overrides (gRFC A39).
import { quote } from '../util/text';
import * as wire from '../wire/config';
import { typeNameOf } from '../wire/scalars';
import type { FilterConfig, FilterOverrides, HttpFilter } from './model/routes';
import { wrongType } from './type-url';
import { NONE, type Validation } from './validation';

const ROUTER = 'envoy.extensions.filters.http.router.v3.Router';
const FILTER_CONFIG = 'envoy.config.route.v3.FilterConfig';
export const NO_OVERRIDES: FilterOverrides = Object.freeze(Object.create(null) as FilterOverrides);

export function validateFilterChain(
  messages: readonly wire.HttpFilter[],
  check: Validation,
): readonly HttpFilter[] {
  const names = new Set<string>();
  const filters: HttpFilter[] = [];
  let ended = false;
  check.each('http_filters', messages, ({ name, typedConfig, isOptional, disabled }) => {
    if (!name) check.reject('name', 'is required');
    if (names.has(name)) check.reject('name', `repeats ${quote(name)}`);
    names.add(name);
    const isRouter = typedConfig && typeNameOf(typedConfig.type_url) === ROUTER;
    const filter = check.within('typed_config', () => {
      if (!isRouter) return parseFilter(typedConfig, isOptional, disabled, check);
      check.decode(wire.router.Router, typedConfig.value);
      return undefined;
    });
    if (ended && (filter || isRouter)) check.reject('', 'follows the router, which must be last');
    if (isRouter) ended = true;
    if (filter) filters.push({ name, ...filter });
  });
  if (!ended) check.reject('http_filters', 'must end with the router filter');
  return filters.length ? filters : NONE;
}

export function validateOverrides(
  configs: Readonly<Record<string, wire.Any>>,
  check: Validation,
): FilterOverrides {
  let overrides: Record<string, FilterConfig> | undefined;
  for (const [name, any] of Object.entries(configs)) {
    const override = check.within(`typed_per_filter_config[${quote(name)}]`, () => {
      if (typeNameOf(any.type_url) !== FILTER_CONFIG) return parseFilter(any, false, false, check);
      const { config, isOptional, disabled } = check.decode(wire.route.FilterConfig, any.value);
      if (disabled) return { type: '', config: undefined, disabled };
      return check.within('config', () => parseFilter(config, isOptional, false, check));
    });
    if (!override) continue;
    overrides ??= Object.create(null) as Record<string, FilterConfig>;
    overrides[name] = override;
  }
  return overrides ?? NO_OVERRIDES;
}

/** Undefined for an optional filter that we do not have. */
function parseFilter(
  any: wire.Any | null | undefined,
  optional: boolean,
  disabled: boolean,
  check: Validation,
): FilterConfig | undefined {
  const parser = any && check.context.filters.get(typeNameOf(any.type_url));
  if (parser) return { type: parser.type, config: parser.parse(any.value, check), disabled };
  if (optional) {
    check.skip('');
    return undefined;
  }
  if (!any) check.reject('', 'is required');
  check.reject('', wrongType(any.type_url, 'which is not supported and not marked `is_optional`'));
}
