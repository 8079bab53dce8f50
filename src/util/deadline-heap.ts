// Moved.
export * from './timer-queue';
