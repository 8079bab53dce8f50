// Authorization on a server (gRFC A41).
import { RBAC } from '../../resources/http-filters';
import type { Validation } from '../../resources/validation';
import { DenialLog } from '../rbac/denial-log';
import { Engine } from '../rbac/engine';
import type { RuleSet } from '../rbac/model';
import { validateRuleSet } from '../rbac/validate';
import { envoy } from '../../wire/generated/rbac';
import type { Exchange, Filter, FilterDefinition, Refusal } from './filter';

const messages = envoy.extensions.filters.http.rbac.v3;
/** The same whatever the cause, so that a caller learns nothing of the rules. */
const DENIED: Refusal = { httpStatus: 403, grpcStatus: 7, message: 'Access denied' };

interface RbacConfig {
  readonly rules: RuleSet | undefined;
  readonly shadowRules: RuleSet | undefined;
}

const denials = new DenialLog('RBAC denied');
const shadowDenials = new DenialLog('RBAC shadow rules would have denied');
/** Routes that share a configuration share what has been worked out for each connection. */
const filters = new WeakMap<RbacConfig, Filter>();

export const rbac: FilterDefinition<RbacConfig> = {
  type: RBAC,
  parse: (bytes, check) => validate(check.decode(messages.RBAC, bytes), check),
  override: {
    type: `${RBAC}PerRoute`,
    parse(bytes, check) {
      // Without `rbac`, it turns the filter off for its routes.
      const message = check.decode(messages.RBACPerRoute, bytes).rbac;
      return check.within('rbac', () => validate(message, check));
    },
  },
  create(config) {
    if (!config.rules && !config.shadowRules) return undefined;
    const filter = filters.get(config) ?? createFilter(config);
    filters.set(config, filter);
    return filter;
  },
};

function validate(
  message: envoy.extensions.filters.http.rbac.v3.RBAC | null | undefined,
  check: Validation,
): RbacConfig {
  const read = (field: string, rules?: envoy.config.rbac.v3.RBAC | null): RuleSet | undefined =>
    rules ? check.within(field, () => validateRuleSet(rules, check)) : undefined;
  return {
    rules: read('rules', message?.rules),
    shadowRules: read('shadow_rules', message?.shadowRules),
  };
}

function createFilter({ rules, shadowRules }: RbacConfig): Filter {
  const enforce = rules && judge(rules, denials);
  const rehearse = shadowRules && judge(shadowRules, shadowDenials);
  return {
    onRequest(exchange) {
      rehearse?.(exchange);
      return enforce?.(exchange);
    },
  };
}

function judge(
  { action, policies }: RuleSet,
  log: DenialLog,
): (exchange: Exchange) => Refusal | undefined {
  const engine = new Engine(policies);
  return ({ request, env }) => {
    const { peer } = request;
    if (!peer) return DENIED;
    const policy = engine.match(request, peer);
    if (action === 'allow' ? policy : !policy) return undefined;
    log.add(env, peer, request.path, policy);
    return DENIED;
  };
}
