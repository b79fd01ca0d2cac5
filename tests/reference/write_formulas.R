# Writes formulas.json. Run from this folder: Rscript write_formulas.R
library(survival)
library(splines)
library(jsonlite)

data <- transform(veteran, celltype = as.character(celltype))
terms <- c(
  "(karno + age + trt)^2",
  "karno %in% celltype",
  "celltype / karno",
  "celltype + karno - 1",
  ". - age - celltype",
  "factor(trt):karno + factor(prior) * age",
  "factor(trt, levels = c(2, 1), labels = c('test', 'standard'))",
  "relevel(factor(celltype), ref = 'large')",
  "as.factor(trt) + as.numeric(age > 60) + as.integer(karno / 7)",
  "splines::ns(age, 3) + strata (celltype)",
  "ns(age, knots = c(50, 60), Boundary.knots = c(40, 70))",
  "ns(age, df = 3, Boundary.knots = c(40, 70))",
  "bs(age, knots = c(50, 60))",
  "poly(age, 2, raw = TRUE) + scale(karno)",
  "cut(age, 3) + cut(karno, quantile(karno), include.lowest = TRUE)",
  "log(age, 2) + sqrt(karno) + pmin(diagtime, 12) + ceiling(age / 10)",
  "ifelse(age > 60, 1, 0) + I(celltype == 'adeno') + I((age > 60) & (karno < 50))",
  "interaction(trt, prior)",
  "karno * strata(trt, prior)",
  "celltype:strata(trt) + strata(trt)"
)
cases <- lapply(setNames(terms, terms), function(term) {
  formula <- as.formula(paste("Surv(time, status) ~", term))
  fit <- coxph(formula, data, eps = 1e-11, iter.max = 100)
  # Columns may come in another order, so the coefficients are sorted.
  list(loglik = fit$loglik[2], coef = I(unname(sort(coef(fit)))))
})
write_json(list(survival = as.character(packageVersion("survival")), cases = cases),
           "formulas.json", auto_unbox = TRUE, digits = I(15), pretty = TRUE)
