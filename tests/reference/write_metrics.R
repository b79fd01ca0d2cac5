# Writes metrics.json. Run from this folder: Rscript write_metrics.R
library(survival)
library(jsonlite)

# `score` and `weights` are expressions that R and pandas both read.
ranked <- function(data, table, outcome, score, method = "harrell", weights = NULL, strata = NULL,
                   cluster = NULL, max_time = NULL) {
  value <- function(text) if (!is.null(text)) eval(str2lang(text), data)
  found <- concordancefit(
    value(outcome), value(score), value(strata), value(weights), ymax = max_time,
    timewt = c(harrell = "n", uno = "n/G2")[[method]], cluster = value(cluster), reverse = TRUE
  )
  list(
    table = table, outcome = outcome, score = score, weights = weights,
    options = list(method = method, strata = strata, cluster = cluster, max_time = max_time),
    estimate = unname(found$concordance), se = sqrt(found$var),
    pairs = unname(colSums(rbind(found$count))[1:3])
  )
}

scored <- function(data, table, outcome, covariates, times) {
  fit <- do.call(coxph, list(as.formula(paste(outcome, "~", covariates)), data, model = TRUE))
  found <- brier(fit, times, detail = TRUE)
  # One row's curve and the coefficients give every row's.
  list(
    table = table, outcome = outcome, times = times, coef = as.list(coef(fit)),
    first_row = 1 - found$phat[, 1], brier = found$brier, explained = found$rsquared
  )
}

right <- "Surv(time, status)"
concordances <- list(
  veteran = ranked(veteran, "veteran", right, "-karno"),
  veteran_untied = ranked(veteran, "veteran", right, "age / 701 - karno + diagtime / 13"),
  veteran_all = ranked(veteran, "veteran", right, "-karno", weights = "age / 50", strata = "celltype", cluster = "diagtime"),
  veteran_early = ranked(veteran, "veteran", right, "-karno", max_time = 100),
  lung_uno = ranked(lung, "cancer", "Surv(time, status == 2)", "age", "uno"),
  lung_uno_all = ranked(lung, "cancer", "Surv(time, status == 2)", "age", "uno", "age / 50", "sex", max_time = 600),
  mgus2_uno = ranked(mgus2, "mgus2", "Surv(futime, death)", "age", "uno"),
  heart = ranked(heart, "heart", "Surv(start, stop, event)", "age - year", cluster = "id"),
  cgd = ranked(cgd, "cgd", "Surv(tstart, tstop, status)", "-age", weights = "height / 100", strata = "sex", cluster = "id"),
  retinopathy = ranked(retinopathy, "retinopathy", "Surv(futime, status)", "risk - trt", strata = "id"),
  flchain = ranked(flchain, "flchain", "Surv(futime, death)", "age")
)
briers <- list(
  veteran = scored(veteran, "veteran", right, "karno + age", c(20, 52, 111, 300)),
  mgus2 = scored(mgus2, "mgus2", "Surv(futime, death)", "age", c(12, 60, 120, 240))
)
write_json(
  list(survival = as.character(packageVersion("survival")), cases = list(concordance = concordances, brier = briers)),
  "metrics.json", auto_unbox = TRUE, digits = I(15), pretty = TRUE, null = "null"
)
