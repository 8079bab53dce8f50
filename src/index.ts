export type { Clock, Timer } from './util/clock';
export { XdsError, type XdsErrorCode, type XdsErrorStage } from './util/errors';
export type { Logger } from './util/log';
