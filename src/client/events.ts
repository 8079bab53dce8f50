// Moved.
export * from '../telemetry/reporter';
