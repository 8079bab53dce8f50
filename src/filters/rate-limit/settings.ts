// What the local and the global filter have in common.
import type { HeaderAddition } from '../../resources/model/http';
import { validateAdditions as validateWithOperators } from '../../resources/route/header-edits';
import { MAX_STAGE } from '../../resources/route/rate-limit-rules';
import type { Validation } from '../../resources/validation';
import { applyEdits } from '../../routing/header-edits';
import { HeaderList } from '../../routing/http-headers';
import { fractionOf } from '../../routing/match';
import type { Refusal, Stream } from '../../routing/stream';
import type { Environment } from '../../util/environment';
import { quote } from '../../util/text';
import type { envoy } from '../../wire/generated/config';
import type { RuleChoice } from './descriptors';

type Message<M> = M | null | undefined;

const RESOURCE_EXHAUSTED = 8;
const HOST_RULES = ['unless_route', 'include', 'ignore'] as const;

/** A share of requests, from 0 to 1, and the runtime key that overrides it. */
export interface Share {
  readonly fraction: number;
  readonly fractionKey: string;
}

export function validateShare(
  field: string,
  message: Message<envoy.config.core.v3.RuntimeFractionalPercent>,
  unset: Share,
  check: Validation,
): Share {
  if (!message) return unset;
  if (!message.defaultValue) check.reject(`${field}.default_value`, 'is required');
  const fraction = check.fraction(`${field}.default_value`, message.defaultValue);
  return { fraction, fractionKey: message.runtimeKey };
}

export function draw(given: Share, env: Environment): boolean {
  const share = fractionOf(given, env);
  return share >= 1 || (share > 0 && env.random() < share);
}

export function validateStage(stage: number, check: Validation): number {
  return stage > MAX_STAGE ? check.reject('stage', `is ${stage}, above ${MAX_STAGE}`) : stage;
}

export function validateHostRules(option: number, check: Validation): RuleChoice['hostRules'] {
  return HOST_RULES[option] ?? check.reject('vh_rate_limits', `is unknown (${option})`);
}

export function validateHeadersVersion(version: number, check: Validation): boolean {
  if (version !== 0 && version !== 1) {
    check.reject('enable_x_ratelimit_headers', `is unknown (${version})`);
  }
  return version === 1;
}

/** Undefined if it is below `least`. */
export function validateStatus(
  field: string,
  status: Message<{ readonly code: number }>,
  least: number,
  check: Validation,
): number | undefined {
  const code = status?.code ?? 0;
  if (code < 0 || code > 599) check.reject(`${field}.code`, `is ${code}, not an HTTP status`);
  return code < least ? undefined : code;
}

export function overLimit(
  httpStatus = 429,
  asResourceExhausted: boolean,
  message: string,
): Refusal {
  return { httpStatus, message, ...(asResourceExhausted && { grpcStatus: RESOURCE_EXHAUSTED }) };
}

// The headers that a rate limit adds, from its configuration or from its service.

export type Header = readonly [name: string, value: string];

const NAME = /^[!#$%&'*+.^_`|~\da-z-]+$/;
const VALUE = /^[\t -~]*$/;
/** These say where a message goes or ends, or belong to one connection. */
const RESERVED =
  /^(host|content-length|transfer-encoding|te|trailer|connection|keep-alive|proxy-connection|upgrade|http2-settings|expect|__proto__)$/;

export function isSafeHeader(name: string, value: string): boolean {
  return NAME.test(name) && VALUE.test(value) && !RESERVED.test(name);
}

export function validateAdditions(
  field: string,
  options: Parameters<typeof validateWithOperators>[1],
  check: Validation,
): readonly HeaderAddition[] {
  const additions = validateWithOperators(field, options, check);
  for (const addition of additions) {
    const subject = `has ${quote(addition.name)}`;
    const texts = addition.value.filter(part => typeof part === 'string');
    if (texts.length < addition.value.length) {
      check.refuse(field, `${subject} with a %COMMAND% operator, which is not supported here`);
    }
    if (!isSafeHeader(addition.name, texts.join(''))) {
      check.reject(field, `${subject}, which is reserved or has a value that is not ASCII`);
    }
  }
  return additions;
}

export function withAdditions(
  headers: readonly Header[],
  additions: readonly HeaderAddition[],
  stream: Stream,
): Header[] {
  const list = new HeaderList(headers.flat());
  applyEdits([{ remove: [], add: additions }], list, stream);
  return list.pairs();
}

export function addRetryAfter(headers: Header[], { httpStatus }: Refusal, seconds: number): void {
  if (httpStatus !== 429 || headers.some(([name]) => name === 'retry-after')) return;
  headers.push(['retry-after', String(Math.max(seconds, 1))]);
}
