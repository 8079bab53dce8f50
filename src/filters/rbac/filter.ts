// Authorization on a server (gRFC A41) and on a gateway.
import type { Validation } from '../../resources/validation';
import type { Peer } from '../../routing/request';
import type { Refusal, Stream } from '../../routing/stream';
import { envoy } from '../../wire/generated/rbac';
import type { FilterType } from '../filter';
import { DenialLog } from './denial-log';
import { Engine, type RuleSet } from './engine';
import { validateRuleSet } from './validate';

const RBAC = 'envoy.extensions.filters.http.rbac.v3.RBAC';
const messages = envoy.extensions.filters.http.rbac.v3;
/** The same whatever the cause, so that a caller learns nothing of the rules. */
const DENIED: Refusal = {
  httpStatus: 403,
  grpcStatus: 7,
  message: 'Access denied',
  body: 'RBAC: access denied',
};

interface RbacConfig {
  readonly rules: RuleSet | undefined;
  readonly shadowRules: RuleSet | undefined;
}

type Judge = (stream: Stream, peer: Peer) => Refusal | undefined;

const denials = new DenialLog('RBAC denied');
const shadowDenials = new DenialLog('RBAC shadow rules would have denied');
/** Routes that share a configuration share what has been worked out for each connection. */
const judges = new WeakMap<RbacConfig, Judge>();

export const rbac: FilterType<RbacConfig> = {
  type: RBAC,
  sides: ['inbound'],
  enforcesSecurity: true,
  parse: (bytes, check) => validate(check.decode(messages.RBAC, bytes), check),
  override: {
    type: `${RBAC}PerRoute`,
    parse(bytes, check) {
      // Without `rbac`, it turns the filter off for its routes.
      const message = check.decode(messages.RBACPerRoute, bytes).rbac;
      return check.within('rbac', () => validate(message, check));
    },
  },
  create(config, { isInbound }) {
    // Shadow rules refuse nothing, so a process's own requests may go without them.
    if (!config.rules && !(config.shadowRules && isInbound)) return undefined;
    const decide = judges.get(config) ?? createJudge(config);
    judges.set(config, decide);
    const authorize = (stream: Stream): Refusal | undefined =>
      stream.request.peer ? decide(stream, stream.request.peer) : DENIED;
    return { onRequest: authorize, onReroute: authorize };
  },
};

export const networkRbac: FilterType<RbacConfig> = {
  type: 'envoy.extensions.filters.network.rbac.v3.RBAC',
  sides: ['network'],
  enforcesSecurity: true,
  parse: (bytes, check) =>
    validate(check.decode(envoy.extensions.filters.network.rbac.v3.RBAC, bytes), check),
  create: (config, context) => rbac.create(config, context),
};

function validate(
  message:
    Pick<envoy.extensions.filters.http.rbac.v3.RBAC, 'rules' | 'shadowRules'> | null | undefined,
  check: Validation,
): RbacConfig {
  const read = (field: string, rules?: envoy.config.rbac.v3.RBAC | null): RuleSet | undefined =>
    rules ? check.within(field, () => validateRuleSet(rules, check)) : undefined;
  return {
    rules: read('rules', message?.rules),
    shadowRules: read('shadow_rules', message?.shadowRules),
  };
}

function createJudge({ rules, shadowRules }: RbacConfig): Judge {
  const enforce = rules && judge(rules, denials);
  const rehearse = shadowRules && judge(shadowRules, shadowDenials);
  return (stream, peer) => {
    rehearse?.(stream, peer);
    return enforce?.(stream, peer);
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
