// Authorization of requests (gRFC A41) and of connections, on a server and on a gateway.
import type { Role } from '../../resources/model/listener';
import type { Validation } from '../../resources/validation';
import type { Refusal, Stream } from '../../routing/stream';
import { quote } from '../../util/text';
import { envoy } from '../../wire/generated/rbac';
import type { FilterType, Forecast } from '../filter';
import { DenialLog } from './denial-log';
import { Engine } from './engine';
import { Facts } from './facts';
import { type Policy, type RuleSet, validateRuleMatcher, validateRules } from './validate';

const RBAC = 'envoy.extensions.filters.http.rbac.v3.RBAC';
const { http, network } = envoy.extensions.filters;
/** The same whatever the cause, so that a caller learns nothing of the rules. */
const DENIED: Refusal = {
  httpStatus: 403,
  grpcStatus: 7,
  message: 'Access denied',
  body: 'RBAC: access denied',
};
/** Istio's shadow rules of this prefix deny nothing. They choose what goes to ext_authz. */
const ISTIO_CUSTOM = 'istio_ext_authz_';

interface RbacConfig {
  readonly rules: RuleSet | undefined;
  readonly shadowRules: RuleSet | undefined;
  /** These begin the keys of dynamic metadata. A network filter writes none for its `rules`. */
  readonly prefix: string | undefined;
  readonly shadowPrefix: string;
  readonly delayDenyMs?: number | undefined;
}

type Fields = Readonly<Record<string, unknown>>;
type Message = envoy.extensions.filters.http.rbac.v3.RBAC;

const denials = new DenialLog('RBAC denied');
const shadowDenials = new DenialLog('RBAC shadow rules would have denied');
/** Routes that share their rules share one index of them. */
const engines = new WeakMap<RuleSet, Engine<Policy>>();

export const rbac: FilterType<RbacConfig> = {
  type: RBAC,
  sides: ['inbound'],
  enforcesSecurity: true,
  parse: (bytes, check) => validateHttp(check.decode(http.rbac.v3.RBAC, bytes), check),
  override: {
    type: `${RBAC}PerRoute`,
    parse(bytes, check) {
      // Without `rbac`, it turns the filter off for its routes.
      const message = check.decode(http.rbac.v3.RBACPerRoute, bytes).rbac;
      return check.within('rbac', () => validateHttp(message, check));
    },
  },
  create(config, { inChain, isInbound, role }) {
    // Shadow rules refuse nothing, so a process's own requests may go without them.
    if (!config.rules && !(isInbound && (config.shadowRules ?? inChain.shadowRules))) {
      return undefined;
    }
    const prefix = config.prefix || inChain.prefix;
    const shadowPrefix = config.shadowPrefix || inChain.shadowPrefix;
    const judge = new Judge({ ...config, prefix, shadowPrefix }, 'envoy.filters.http.rbac', role);
    const authorize = (stream: Stream): Refusal | undefined => judge.authorize(stream);
    return { onRequest: authorize, onReroute: authorize, foresee: stream => judge.foresee(stream) };
  },
};

export const networkRbac: FilterType<RbacConfig> = {
  type: 'envoy.extensions.filters.network.rbac.v3.RBAC',
  sides: ['network'],
  enforcesSecurity: true,
  parse(bytes, check) {
    const message = check.decode(network.rbac.v3.RBAC, bytes);
    return {
      ...validateRuleSets(message, true, check),
      prefix: undefined,
      shadowPrefix: message.shadowRulesStatPrefix,
      delayDenyMs: check.duration('delay_deny', message.delayDeny),
    };
  },
  create(config, { role }) {
    if (!config.rules && !config.shadowRules) return undefined;
    const { delayDenyMs } = config;
    const judge = new Judge(config, 'envoy.filters.network.rbac', role);
    return {
      onRequest(stream) {
        const refusal = judge.authorize(stream);
        if (!refusal || !delayDenyMs) return refusal;
        return new Promise(resolve => {
          const timer = stream.env.clock.after(delayDenyMs, () => resolve(refusal));
          stream.onEnd(() => {
            timer.cancel();
            resolve(refusal);
          });
        });
      },
      foresee: stream => judge.foresee(stream),
    };
  },
};

function validateHttp(message: Message | null | undefined, check: Validation): RbacConfig {
  return {
    ...validateRuleSets(message ?? {}, false, check),
    prefix: message?.rulesStatPrefix ?? '',
    shadowPrefix: message?.shadowRulesStatPrefix ?? '',
  };
}

function validateRuleSets(
  message: Partial<Pick<Message, 'rules' | 'matcher' | 'shadowRules' | 'shadowMatcher'>>,
  isNetwork: boolean,
  check: Validation,
): Pick<RbacConfig, 'rules' | 'shadowRules'> {
  const read = (
    prefix: string,
    rules: Message['rules'],
    matcher: Message['matcher'],
  ): RuleSet | undefined => {
    if (matcher) {
      // As the API says, a matcher replaces the rules beside it.
      if (rules) check.skip(`${prefix}rules`);
      return check.within(`${prefix}matcher`, () => validateRuleMatcher(matcher, isNetwork, check));
    }
    if (!rules) return undefined;
    return check.within(`${prefix}rules`, () => validateRules(rules, isNetwork, check));
  };
  return {
    rules: read('', message.rules, message.matcher),
    shadowRules: read('shadow_', message.shadowRules, message.shadowMatcher),
  };
}

/** Decides by one configuration, and leaves the dynamic metadata that Envoy's filter does. */
class Judge {
  private readonly enforced: Engine<Policy> | undefined;
  private readonly shadow: Engine<Policy> | undefined;
  private readonly enforcedKeys: Keys | undefined;
  private readonly shadowKeys: Keys;
  /** Most requests are decided as the one before was, and can share its metadata. */
  private last: Decision | undefined = undefined;

  constructor(
    private readonly config: RbacConfig,
    private readonly namespace: string,
    private readonly role: Role,
  ) {
    const { rules, shadowRules, prefix, shadowPrefix } = config;
    this.enforced = rules && engineOf(rules);
    this.shadow = shadowRules && engineOf(shadowRules);
    this.enforcedKeys = prefix === undefined ? undefined : keysOf(`${prefix}enforced`);
    this.shadowKeys = keysOf(`${shadowPrefix}shadow`);
  }

  authorize(stream: Stream): Refusal | undefined {
    const { request, env } = stream;
    const { peer } = request;
    const { rules, shadowRules, shadowPrefix } = this.config;
    if (!peer) return DENIED;
    const facts = new Facts(stream, peer, this.role === 'gateway');
    const { policy, shadowPolicy } = this.match(stream, facts);
    const what = request.isConnection ? 'a connection' : request.path;
    if (denies(shadowRules, shadowPolicy) && !shadowPrefix.startsWith(ISTIO_CUSTOM)) {
      shadowDenials.add(env, peer, what, shadowPolicy);
    }
    if (!denies(rules, policy)) return undefined;
    denials.add(env, peer, what, policy, doubtOf(facts));
    return DENIED;
  }

  foresee(stream: Stream): Forecast {
    const { peer } = stream.request;
    const { rules, shadowRules, delayDenyMs } = this.config;
    const refusal = { value: DENIED, share: 1 };
    if (!peer) return { refusal, reason: 'the caller is unknown' };
    const facts = new Facts(stream, peer, this.role === 'gateway');
    const { policy, shadowPolicy } = this.match(stream, facts);
    const reason = rules
      ? describe(rules, policy, '')
      : shadowRules && describe(shadowRules, shadowPolicy, 'shadow ');
    if (!denies(rules, policy)) return { reason };
    const delayMs = delayDenyMs ? { value: delayDenyMs, share: 1 } : undefined;
    return { refusal, reason: `${reason}${doubtOf(facts)}`, delayMs };
  }

  private match({ metadata }: Stream, facts: Facts): Decision {
    const { rules, shadowRules } = this.config;
    const shadowPolicy = this.shadow?.match(facts);
    const policy = this.enforced?.match(facts);
    const before = metadata.get(this.namespace) as Fields | undefined;
    let { last } = this;
    if (
      !last ||
      last.before !== before ||
      last.policy !== policy ||
      last.shadowPolicy !== shadowPolicy
    ) {
      const fields = { ...before };
      record(fields, this.shadowKeys, shadowRules, shadowPolicy);
      if (this.enforcedKeys) record(fields, this.enforcedKeys, rules, policy);
      last = this.last = { before, policy, shadowPolicy, fields };
    }
    metadata.set(this.namespace, last.fields);
    if (rules?.logs) {
      const shared = metadata.get('envoy.common') as Fields | undefined;
      metadata.set('envoy.common', { ...shared, access_log_hint: policy?.action === 'LOG' });
    }
    return last;
  }
}

interface Decision {
  readonly policy: Policy | undefined;
  readonly shadowPolicy: Policy | undefined;
  /** The filter's metadata as it was found, and as it is left. */
  readonly before: Fields | undefined;
  readonly fields: Fields;
}

interface Keys {
  readonly policy: string;
  readonly result: string;
}

function keysOf(prefix: string): Keys {
  return { policy: `${prefix}_effective_policy_id`, result: `${prefix}_engine_result` };
}

/** As in Envoy, a key that gets no value here keeps the one that an earlier RBAC filter gave it. */
function record(
  fields: Record<string, unknown>,
  keys: Keys,
  rules: RuleSet | undefined,
  policy: Policy | undefined,
): void {
  const result = rules && (denies(rules, policy) ? 'denied' : 'allowed');
  fields[keys.policy] = policy?.id ?? fields[keys.policy];
  fields[keys.result] = result ?? fields[keys.result];
}

function engineOf(rules: RuleSet): Engine<Policy> {
  const engine =
    engines.get(rules) ?? new Engine(rules.branches, ({ action }) => action === 'DENY');
  engines.set(rules, engine);
  return engine;
}

function denies(rules: RuleSet | undefined, policy: Policy | undefined): boolean {
  return policy ? policy.action === 'DENY' : rules?.action === 'ALLOW';
}

function doubtOf({ unsupplied }: Facts): string {
  if (!unsupplied) return '';
  const key = `${quote(unsupplied.path[0] ?? '')} of ${quote(unsupplied.filter)}`;
  return `, and no filter supplies the metadata ${key}, which counts against the caller`;
}

function describe({ action }: RuleSet, policy: Policy | undefined, kind: string): string {
  if (!policy) return `no ${kind}${action} policy matches`;
  return `the ${kind}${policy.action} policy ${quote(policy.name)} matches`;
}
