// Authorization on a server (gRFC A41) and on a gateway.
import { RBAC } from '../../resources/listener/http-filters';
import type { Validation } from '../../resources/validation';
import type { Peer } from '../../routing/request';
import { XdsError } from '../../util/errors';
import { UNAVAILABLE } from '../../util/status';
import { envoy } from '../../wire/generated/rbac';
import type { Exchange, FilterDefinition, Refusal } from '../filter';
import { DenialLog } from './denial-log';
import { Engine } from './engine';
import type { RuleSet } from './model';
import { validateRuleSet } from './validate';

const messages = envoy.extensions.filters.http.rbac.v3;
/** The same whatever the cause, so that a caller learns nothing of the rules. */
const DENIED: Refusal = {
  httpStatus: 403,
  grpcStatus: 7,
  message: 'Access denied',
  body: 'RBAC: access denied',
};

const NO_CALLER =
  'The Listener has an RBAC filter, which only a server or a gateway runs; list it in `skipFilters` to go without it';
const UNENFORCEABLE: Refusal = {
  httpStatus: 500,
  grpcStatus: UNAVAILABLE,
  message: NO_CALLER,
  get error() {
    return new XdsError('FILTER_FAILED', NO_CALLER);
  },
};

interface RbacConfig {
  /** Whether the process's own requests, which have no caller to judge, may go without it. */
  readonly waivable: boolean;
  readonly rules: RuleSet | undefined;
  readonly shadowRules: RuleSet | undefined;
}

type Judge = (exchange: Exchange, peer: Peer) => Refusal | undefined;

const denials = new DenialLog('RBAC denied');
const shadowDenials = new DenialLog('RBAC shadow rules would have denied');
/** Routes that share a configuration share what has been worked out for each connection. */
const judges = new WeakMap<RbacConfig, Judge>();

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
  create(config, _runtime, { config: inChain, discovery }) {
    if (!config.rules && !config.shadowRules) return undefined;
    const decide = judges.get(config) ?? createJudge(config);
    judges.set(config, decide);
    const waivable = (inChain as RbacConfig).waivable && discovery?.optional !== false;
    const withoutCaller = waivable || !config.rules ? undefined : UNENFORCEABLE;
    const authorize = (exchange: Exchange): Refusal | undefined => {
      const { peer } = exchange.request;
      return peer ? decide(exchange, peer) : withoutCaller;
    };
    return { onRequest: authorize, onReroute: authorize };
  },
};

function validate(
  message: envoy.extensions.filters.http.rbac.v3.RBAC | null | undefined,
  check: Validation,
): RbacConfig {
  const read = (field: string, rules?: envoy.config.rbac.v3.RBAC | null): RuleSet | undefined =>
    rules ? check.within(field, () => validateRuleSet(rules, check)) : undefined;
  return {
    // Envoy would enforce it, optional or not. A server never goes without it.
    waivable: !check.rules.routesCallsAsHttp && check.side !== 'server',
    rules: read('rules', message?.rules),
    shadowRules: read('shadow_rules', message?.shadowRules),
  };
}

function createJudge({ rules, shadowRules }: RbacConfig): Judge {
  const enforce = rules && judge(rules, denials);
  const rehearse = shadowRules && judge(shadowRules, shadowDenials);
  return (exchange, peer) => {
    rehearse?.(exchange, peer);
    return enforce?.(exchange, peer);
  };
}

function judge({ action, policies }: RuleSet, log: DenialLog): Judge {
  const engine = new Engine(policies);
  return ({ request, env }, peer) => {
    const policy = engine.match(request, peer);
    if (action === 'allow' ? policy : !policy) return undefined;
    log.add(env, peer, request.path, policy);
    return DENIED;
  };
}
